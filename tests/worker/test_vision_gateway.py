"""From files, through a real gateway, to the tokens that `transformers` makes of the same files."""

import io

import av
import numpy as np
import pytest
from PIL import Image

from tests.media.samples import data_url, saved
from tests.worker.client import start
from tests.worker.vision_models import VisionReference, write_idefics3, write_qwen3_vl

pytestmark = pytest.mark.slow

COUNT = 12


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), "uint8"))


def image_part(image):
    return {"type": "image_url", "image_url": {"url": data_url(saved(image))}}


def video_part(frames):
    """Lossless, at one frame a second."""
    file = io.BytesIO()
    with av.open(file, "w", format="mov") as container:
        stream = container.add_stream("png", rate=1)
        stream.width, stream.height, stream.pix_fmt = *frames[0].size, "rgb24"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode(None))
    return {"type": "video_url", "video_url": {"url": data_url(file.getvalue(), "video/quicktime")}}


async def ask(client, *parts):
    messages = [{"role": "user", "content": list(parts)}]
    reply = await client.chat(model="tiny", messages=messages, temperature=0, max_tokens=COUNT)
    assert reply.status == 200, reply.raw
    return reply.data["choices"][0]["message"]["content"], reply.data["usage"]


@pytest.fixture(scope="module")
def image_and_video(tmp_path_factory, smollm):
    """The checkpoint, the message's parts, the prompt's length, the right answer and the bytes of pixels."""
    from transformers import Qwen2VLImageProcessorPil

    folder = write_qwen3_vl(tmp_path_factory.mktemp("qwen3_vl"), smollm)
    reference, processor = VisionReference(folder), Qwen2VLImageProcessorPil.from_pretrained(folder)
    image, frames = noise(160, 96), [noise(64, 128, seed) for seed in range(4)]
    tensors = dict(processor([image], return_tensors="np"))
    # The video processor needs torchvision. An image's patches hold it twice, and a clip's hold two frames.
    doubled = processor(frames, return_tensors="np")["pixel_values"].reshape(2, 2, 32, 3, 2, 256)
    tensors["pixel_values_videos"] = doubled[..., 0, :].transpose(0, 2, 3, 1, 4).reshape(64, 1536)
    tensors["video_grid_thw"] = np.array([[2, 8, 4]])
    pairs = (f"<{time} seconds><|vision_start|>{'<|video_pad|>' * 8}<|vision_end|>" for time in (0.5, 2.5))
    ids = reference.tokenizer.encode(
        f"<|im_start|>user\n<|vision_start|>{'<|image_pad|>' * 15}<|vision_end|>and{''.join(pairs)}"
        "<|im_end|>\n<|im_start|>assistant\n"
    )
    answer = reference.tokenizer.decode(reference.greedy(ids, COUNT, **tensors), skip_special_tokens=True)
    parts = image_part(image), {"type": "text", "text": "and"}, video_part(frames)
    return (
        folder,
        parts,
        len(ids),
        answer,
        tensors["pixel_values"].nbytes + tensors["pixel_values_videos"].nbytes,
    )


@pytest.mark.parametrize(
    ("gateway_mode", "worker_mode", "path"),
    [
        ("inline", None, "inline"),
        ("shm", None, "shm"),
        ("rdma", "rdma", "remote"),
        ("rdma", None, "inline"),
        ("auto", "inline", "inline"),
    ],
)
async def test_an_image_and_a_video_by_each_path(
    request, rig, image_and_video, gateway_mode, worker_mode, path
):
    if "rdma" in (gateway_mode, worker_mode):
        request.getfixturevalue("nixl_on_loopback")
    folder, parts, length, answer, pixel_bytes = image_and_video
    async with start(folder, served_model_name="tiny", multimodal_tensor_transport=worker_mode) as worker:
        client = await rig.gateway(
            f"grpc://{worker.address}",
            multimodal_tensor_transport=gateway_mode,
            rdma_listen_ip="127.0.0.1",
            rdma_listen_port=0,
        )
        text, usage = await ask(client, *parts)
    assert (text, usage["prompt_tokens"]) == (answer, length)
    assert await client.metric("smg_mm_tensor_bytes_total", path=path) >= pixel_bytes
    assert await client.metric("smg_mm_tensor_bytes_total") < pixel_bytes + 1000


async def test_tiled_images_and_their_prefixes(rig, tmp_path, smollm):
    # Field case 30
    from transformers import AutoProcessor

    write_idefics3(tmp_path, smollm)
    reference, processor = VisionReference(tmp_path), AutoProcessor.from_pretrained(tmp_path)
    before, after = "Look at this picture with care:", "What does it show?"
    cached = []
    async with start(tmp_path, served_model_name="tiny", kv_block_size=4) as worker:
        client = await rig.gateway(f"grpc://{worker.address}")
        for image in (noise(128, 128, seed) for seed in (0, 1, 0)):
            prompt = f"user: {before}<image>{after}<end_of_utterance>\nassistant:"
            inputs = processor(text=prompt, images=[image], return_tensors="np")
            ids = inputs["input_ids"][0].tolist()
            right = reference.greedy(ids, COUNT, pixel_values=inputs["pixel_values"])
            parts = {"type": "text", "text": before}, image_part(image), {"type": "text", "text": after}
            text, usage = await ask(client, *parts)
            assert text == reference.tokenizer.decode(right, skip_special_tokens=True)
            cached.append(usage.get("prompt_tokens_details", {}).get("cached_tokens", 0))
    shared = len(reference.tokenizer.encode(f"user: {before}"))
    assert cached == [0, shared // 4 * 4, (len(ids) - 1) // 4 * 4]


async def test_a_folder_without_its_preprocessor_file_serves_text(rig, tmp_path, smollm, caplog):
    (write_idefics3(tmp_path, smollm) / "preprocessor_config.json").unlink()
    async with start(tmp_path, served_model_name="tiny") as worker:
        client = await rig.gateway(f"grpc://{worker.address}")
        await ask(client, {"type": "text", "text": "Hello"})
        reply = await client.chat(
            model="tiny", messages=[{"role": "user", "content": [image_part(noise(64, 64))]}]
        )
    assert reply.status == 400
    assert "cannot preprocess image" in reply.raw
    assert "no preprocessor_config.json" in caplog.text
