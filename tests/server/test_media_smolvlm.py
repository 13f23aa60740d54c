"""A real vision model, served as a user serves it."""

import base64
import re

import anthropic
import openai
import pytest
from PIL import Image, ImageOps

from tests.cli.commands import FREE_PORTS
from tests.conftest import download
from tests.media.samples import data_url

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What natural feature is in this photo?"
WHOLE = {"mm_processor_kwargs": {"do_image_splitting": False}}


@pytest.fixture(scope="module")
def smolvlm():
    return download(MODEL)


@pytest.fixture
def sideways_photo(shared_data):
    return shared_data / "images/exif/Landscape_6.jpg"


def test_a_photo_is_described_through_all_three_apis(start, smolvlm, sideways_photo):
    url = start("serve", MODEL, *FREE_PORTS, "--threads", 1).expect(r"Serving \S+ at (\S+)\n")[1]
    photo, text = sideways_photo.read_bytes(), {"type": "text", "text": QUESTION}
    shared = {"model": MODEL, "extra_body": WHOLE | {"temperature": 0}}
    with openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0) as client:
        content = [{"type": "image_url", "image_url": {"url": data_url(photo)}}, text]
        messages = [{"role": "user", "content": content}]
        chat = client.chat.completions.create(messages=messages, max_tokens=24, **shared)
        content = [{"type": "input_image", "image_url": data_url(photo)}, text | {"type": "input_text"}]
        messages = [{"role": "user", "content": content}]
        response = client.responses.create(input=messages, max_output_tokens=24, **shared)
    with anthropic.Anthropic(base_url=url, api_key="key", max_retries=0) as client:
        source = {"type": "base64", "media_type": "image/jpeg", "data": base64.b64encode(photo).decode()}
        messages = [{"role": "user", "content": [{"type": "image", "source": source}, text]}]
        message = client.messages.create(messages=messages, max_tokens=24, **shared)
    for answer in (chat.choices[0].message.content, response.output_text, message.content[0].text):
        assert re.search("waterfall", answer, re.IGNORECASE), answer
    assert response.usage.input_tokens_details.cached_tokens >= 64


@pytest.mark.parametrize("splitting", [True, False])
async def test_the_prompt_equals_that_of_transformers(rig, smolvlm, sideways_photo, splitting):
    from transformers import AutoProcessor

    worker = await rig.worker(tokenizer=smolvlm, vision=True)
    client = await rig.gateway(worker)
    image = {"type": "image_url", "image_url": {"url": data_url(sideways_photo.read_bytes())}}
    texts = [{"type": "text", "text": text} for text in ("Compare\n", "\nand ", " please.")]

    def conversation(image):
        return [{"role": "user", "content": [image, texts[0], image, *texts[1:]]}]

    options = {"do_image_splitting": splitting}
    await client.chat(messages=conversation(image), max_tokens=1, mm_processor_kwargs=options)
    processor = AutoProcessor.from_pretrained(smolvlm)
    prompt = processor.apply_chat_template(conversation({"type": "image"}), add_generation_prompt=True)
    with Image.open(sideways_photo) as photo:
        expected = processor(text=prompt, images=[ImageOps.exif_transpose(photo)] * 2, **options)
    assert list(worker.calls[0].prompts[0]) == list(expected["input_ids"][0])
