"""Media from a client's body to a token engine."""

import asyncio
import base64
import subprocess
import sys
import threading

import anthropic
import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer

from herder.core.media import MediaSupport
from herder.media import preprocess, sources
from herder.routing.cache import EVENT_LAG_SECS
from herder.sim.vocabulary import random_text
from tests.media.checkpoints import END, IMAGE, START, VIDEO, write_qwen, write_qwen_audio
from tests.media.origin import open_origin
from tests.media.samples import BLACK, BLUE, GREEN, RED, WHITE, clip, data_url, png, saved, tone
from tests.server.rig import eventually
from tests.worker.vision_models import QWEN_TEMPLATE

BOTH = frozenset({"image", "video"})
SHOT = f"{START}{IMAGE}{END}"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def unknown(tmp_path_factory):
    return write_qwen(tmp_path_factory.mktemp("unknown"), model_type="next_years_model")


@pytest.fixture
def serve(rig, qwen):
    async def serve(folder=qwen, worker_options=None, **support):
        settings = {name: support.pop(name) for name in list(support) if name.startswith("mm_")}
        vision = MediaSupport(**{"modalities": BOTH, "dtype": "uint8"} | support)
        worker = await rig.worker(tokenizer=folder, vision=vision, **worker_options or {})
        return worker, await rig.gateway(worker, **settings)

    return serve


@pytest.fixture
async def origin():
    async with open_origin() as origin:
        yield origin


def part(source, modality="image", **options):
    url = source if isinstance(source, str) else data_url(source)
    return {"type": f"{modality}_url", f"{modality}_url": {"url": url, **options}}


def ask(client, *content, **fields):
    return client.chat(messages=[{"role": "user", "content": list(content)}], **{"max_tokens": 1} | fields)


def colours(call):
    """Of each item's first pixel. A patch holds its red, then its green, then its blue."""
    patches = (np.frombuffer(item.encoder_input.data, np.uint8)[:1536] for item in call.media)
    return [tuple(patch.reshape(3, -1)[:, 0].tolist()) for patch in patches]


def refusal(reply):
    assert reply.status == 400, reply.raw
    return reply.data["error"]["message"]


async def test_items_keep_the_order_in_which_they_were_written(serve, origin):
    worker, client = await serve(mm_allow_private_media_hosts=True)
    wide = origin.url("/wide", png(BLUE, (64, 32)))
    reply = await ask(client, "a", part(png(RED)), "b", part(wide), part(png(RED)), "c")
    (call,) = worker.calls
    assert f"user\na{SHOT}b{START}{IMAGE * 2}{END}{SHOT}c<|im_end|>" in call.prompt
    assert colours(call) == [RED, BLUE, RED]
    assert call.media[0].hash == call.media[2].hash != call.media[1].hash
    (ids,) = call.prompts
    spans = [ids[item.span.offset - 1 :][: item.span.length + 2] for item in call.media]
    assert [worker.tokenizer.decode(span) for span in spans] == [SHOT, START + IMAGE * 2 + END, SHOT]
    assert ids == worker.tokenizer.encode(call.prompt)
    assert reply.data["usage"]["prompt_tokens"] == len(ids)


async def test_an_image_in_a_tool_result_reaches_the_worker_through_every_api(serve):  # Field case 21
    worker, client = await serve()
    function = {"name": "look", "arguments": "{}"}
    await client.openai.chat.completions.create(
        model="sim",
        messages=[
            {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": "1", "content": [part(png(GREEN))]},
        ],
        max_tokens=1,
    )
    output = [{"type": "input_image", "image_url": data_url(png(GREEN))}]
    items = [
        {"type": "function_call", "call_id": "1", **function},
        {"type": "function_call_output", "call_id": "1", "output": output},
    ]
    response = await client.openai.responses.create(model="sim", input=items, max_output_tokens=1)
    counted = await client.openai.responses.input_tokens.count(model="sim", input=items)
    assert counted.input_tokens == response.usage.input_tokens
    source = {"type": "base64", "media_type": "image/jpeg", "data": base64.b64encode(png(GREEN)).decode()}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "image", "source": source}]}
    messages = [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
        {"role": "user", "content": [result]},
    ]
    async with anthropic.AsyncAnthropic(base_url=client.url, api_key="key", max_retries=0) as claude:
        await claude.messages.create(model="sim", messages=messages, max_tokens=1)
        counted = await claude.messages.count_tokens(model="sim", messages=messages)
    assert counted.input_tokens == len(worker.calls[-1].prompts[0])
    assert [colours(call) for call in worker.calls] == [[GREEN]] * 3
    assert all(f"tool\n{SHOT}<|im_end|>" in call.prompt for call in worker.calls)


@pytest.mark.slow
async def test_a_clips_frames_times_and_placeholders_come_from_one_decision(serve):  # Field case 36
    worker, client = await serve(mm_max_frames=12)
    video = clip(range(0, 3000, 100))
    await ask(client, part(video, "video"), part(png()), media_io_kwargs={"video": {"num_frames": 12}})
    await ask(client, part(video, "video", num_frames=12))
    for call in worker.calls:
        (item,) = (each for each in call.media if each.modality == "video")
        assert np.frombuffer(item.side_tensors["video_grid_thw"].data, np.int64).tolist() == [6, 2, 4]
        assert call.prompt.count(f" seconds>{START}{VIDEO * 2}{END}") == len(item.ranges) == 6
        assert "<2.8 seconds>" in call.prompt
    assert worker.calls[0].prompt.index(VIDEO) < worker.calls[0].prompt.index(IMAGE)
    assert "--mm-max-frames" in refusal(await ask(client, part(video, "video", fps=10)))
    assert refusal(await ask(client, part(clip([]) or b"0", "video"))).startswith("Video 1 cannot be used")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "limit"), [("mm_video_process_timeout_secs", 0.001), ("mm_video_max_decoded_bytes", 1000)]
)
async def test_a_clip_past_a_limit_is_refused(serve, name, limit):
    _, client = await serve(**{name: limit})
    reply = await ask(client, part(clip(range(0, 20_000, 100)), "video"))
    assert name.replace("_", "-") in refusal(reply)


@pytest.mark.slow
async def test_an_image_that_might_take_long_is_decoded_where_it_can_be_stopped(serve):
    tiff = part(saved(Image.new("RGB", (2000, 2000), BLUE), "TIFF", compression="tiff_lzw"))
    worker, client = await serve(mm_image_process_timeout_secs=0.001)
    assert "--mm-image-process-timeout-secs" in refusal(await ask(client, tiff))
    assert (await ask(client, part(png()))).status == 200
    worker, client = await serve()
    await ask(client, tiff, part(png()))
    assert colours(worker.calls[0]) == [BLUE, GREEN]
    sliver = part(saved(Image.new("RGB", (900, 1)), "TIFF"))
    assert refusal(await ask(client, sliver)).startswith("Image 1 cannot be used: A 900x1 picture")


async def test_a_requests_items_together_are_bounded(serve):
    worker, client = await serve(mm_per_request_max_decoded_bytes=500_000)
    images = [part(png((shade, 0, 0), (256, 256))) for shade in range(50)]
    assert "--mm-per-request-max-decoded-bytes" in refusal(await ask(client, *images))
    assert await client.metric("herder_media_items_total") < 10
    assert not worker.calls
    assert (await ask(client, *images[:2])).status == 200


@pytest.mark.slow
async def test_a_sound_is_counted_by_its_length(serve, tmp_path):
    _, client = await serve(write_qwen_audio(tmp_path))

    def count(seconds):
        sound = {"data": base64.b64encode(tone(seconds)).decode(), "format": "mp3"}
        content = [{"type": "input_audio", "input_audio": sound}]
        return client.post("/v1/responses/input_tokens", {"input": [{"role": "user", "content": content}]})

    assert (await count(3)).data["input_tokens"] - (await count(1)).data["input_tokens"] == 50
    assert refusal(await count(31)).startswith("Audio 1 cannot be used: The audio lasts 31.000 s")


async def test_overrides_apply_and_enter_the_hash(serve):
    worker, client = await serve()
    image, small = png(size=(256, 256)), {"max_pixels": 128**2}
    await ask(client, part(image))
    await ask(client, part(image), mm_processor_kwargs=small)
    await ask(client, part(image, max_pixels=64**2), mm_processor_kwargs=small)
    await ask(client, part(image) | {"max_long_side_pixel": 96})
    content = [{"type": "input_image", "image_url": data_url(image), "max_pixels": 32**2}]
    first = await client.openai.responses.create(model="sim", input=[{"role": "user", "content": content}])
    assert [call.prompt.count(IMAGE) for call in worker.calls] == [64, 16, 4, 9, 1]
    assert len({call.media[0].hash for call in worker.calls}) == 5
    await client.openai.responses.create(model="sim", input="And?", previous_response_id=first.id)
    assert worker.calls[-1].media[0].hash == worker.calls[-2].media[0].hash
    for fields in ({"mm_processor_kwargs": {"sharpen": 1}}, {"media_io_kwargs": {"image": {"sharpen": 1}}}):
        assert "sharpen" in refusal(await ask(client, part(image), **fields))
    assert "Image 1" in refusal(await ask(client, part(image, max_long_side_pixel="big")))


async def test_the_colour_under_transparency_can_be_chosen(serve):
    clear = part(png((9, 9, 9, 0)))
    worker, client = await serve(mm_alpha_background=("other=black",))
    await ask(client, clear)
    await ask(client, clear, media_io_kwargs={"image": {"rgba_background_color": RED}})
    assert [colours(call) for call in worker.calls] == [[WHITE], [RED]]
    worker, client = await serve(mm_alpha_background=("#00FF00", "sim = Black"))
    await ask(client, clear)
    assert colours(worker.calls[0]) == [BLACK]


@pytest.mark.parametrize("images", [0, 1])
async def test_a_typed_placeholder_stays_text(serve, images):
    worker, client = await serve()
    typed = f"What are {SHOT} and {START}{VIDEO}{END}?"
    await ask(client, typed, *[part(png())] * images)
    (call,) = worker.calls
    assert typed in call.prompt
    counts = [
        call.prompts[0].count(worker.tokenizer.encode(token)[0]) for token in (START, IMAGE, END, VIDEO)
    ]
    assert counts == [images, images, images, 0]


@pytest.mark.parametrize("token", [IMAGE, VIDEO, START])
async def test_a_placeholder_typed_across_parts_stays_text(serve, token):
    worker, client = await serve()
    assert (await ask(client, part(png()), "a" + token[:3], token[3:6], "", token[6:])).status == 200
    (call,) = worker.calls
    assert f"{SHOT}a{token}" in call.prompt
    assert call.prompts[0].count(worker.tokenizer.encode(token)[0]) == SHOT.count(token)


async def test_a_bad_item_is_named_and_nothing_is_dispatched(serve, origin):
    worker, client = await serve(mm_image_max_input_bytes=5000, mm_per_request_image_limit=3)
    good = part(png())
    for bad, words in [
        (part(png()[:-30]), "Image 2 cannot be used: the file is damaged or cut off"),
        (part(b""), "Image 2 cannot be used: the file is empty"),
        (part(bytes(5001)), "Image 2 cannot be used: it is larger than the limit of 5,000 bytes"),
        (part("data:image/png;base64,*"), "Image 2 cannot be used: its data is not valid base64"),
        (part("photo.png"), "Image 2 cannot be used: its URL must start with"),
        (part(origin.url("/a", png())), "Image 2 cannot be used: its URL is refused"),
        (part(png(size=(900, 1))), "Image 2 cannot be used: "),
        (part(tone(0.01), "audio"), "Audio 1 cannot be used: the workers of this model take no audio"),
    ]:
        assert refusal(await ask(client, good, bad, good)).startswith(words)
    assert "--mm-per-request-image-limit" in refusal(await ask(client, *[good] * 4))
    assert not worker.calls
    assert not origin.requests


async def test_the_workers_limits_are_known_before_a_fetch(serve, origin):
    limits = {"modalities": frozenset({"image"}), "item_limits": (("image", 1),), "encoder_budget": 3}
    worker, client = await serve(mm_allow_private_media_hosts=True, **limits)
    url = origin.url("/a", png(size=(64, 64)))
    assert "at most 1" in refusal(await ask(client, part(url), part(url)))
    assert "no video" in refusal(await ask(client, part(url), part(url, "video")))
    assert not origin.requests
    assert "Image 1 cannot be used: it makes 4 tokens" in refusal(await ask(client, part(url)))
    assert not worker.calls


async def test_a_text_far_beyond_the_context_is_refused_from_its_start(serve):
    _, client = await serve(worker_options={"context_length": 100})
    text = {"type": "text", "text": "word " * 220_000}
    for content in ([text], [part(png()), text]):
        assert "is 100 tokens, but the prompt has at least" in refusal(await ask(client, *content))


async def test_decoding_stops_once_the_context_is_full(serve):
    _, client = await serve(worker_options={"context_length": 100})
    reply = await ask(client, *(part(png((shade, 0, 0), (256, 256))) for shade in range(50)))
    assert reply.data["error"]["code"] == "context_length_exceeded"
    assert await client.metric("herder_media_items_total") < 10


async def test_an_item_that_the_template_drops_is_an_error(serve, tmp_path):
    template = QWEN_TEMPLATE.replace("('image', 'image_url')", "('image',) and message.role == 'user'")
    worker, client = await serve(write_qwen(tmp_path, template))
    messages = [{"role": role, "content": [part(png())]} for role in ("user", "assistant", "user")]
    reply = await client.chat(messages=messages)
    assert refusal(reply).startswith("Image 2 cannot be used: this model's chat template shows no image")
    assert not worker.calls


async def test_a_text_model_refuses_media(rig):
    client = await rig.gateway(await rig.worker())
    assert "text only" in refusal(await ask(client, part(png())))


async def test_a_repeated_image_is_neither_unpacked_nor_decoded_again(serve, origin, monkeypatch):
    worker, client = await serve(mm_allow_private_media_hosts=True)
    await ask(client, part(png()))
    monkeypatch.delattr(sources, "read_data_url")
    monkeypatch.delattr(preprocess, "of_image")
    assert (await ask(client, part(png()), part(origin.url("/a", png())))).status == 200
    assert colours(worker.calls[-1]) == [GREEN, GREEN]
    assert await client.metric("herder_media_items_total", source="cached") == 2


async def test_the_gateway_answers_while_a_large_photo_is_decoded(serve, monkeypatch):  # Field case 27
    worker, client = await serve(mm_pixel_cache_mb=0)
    photo = part(saved(Image.new("RGB", (4000, 3000), WHITE), "JPEG"))
    loads, go_on, load = [], threading.Event(), Image.Image.resize

    def held(*arguments, **options):
        loads.append(threading.current_thread())
        assert go_on.wait(30)
        return load(*arguments, **options)

    monkeypatch.setattr(Image.Image, "resize", held)
    asking = asyncio.create_task(ask(client, photo))
    await eventually(lambda: loads)
    assert (await client.get("/health")).status == (await client.chat(max_tokens=1)).status == 200
    assert not asking.done()
    go_on.set()
    assert (await asking).status == 200
    assert colours(worker.calls[-1]) == [WHITE]
    assert threading.current_thread() not in loads


async def test_requests_that_come_together_share_one_decoding(serve, origin):
    _, client = await serve(mm_pixel_cache_mb=0, mm_allow_private_media_hosts=True)
    await ask(client, *[part(origin.url("/a", png()))] * 3)
    assert await client.metric("herder_media_items_total", source="decoded") == len(origin.requests) == 1
    assert await client.metric("herder_media_cache_bytes") == 0


async def test_a_stream_moves_to_another_worker_with_its_image(rig, qwen):
    workers = [await rig.worker(tokenizer=qwen, vision=True) for _ in range(2)]
    client = await rig.gateway(*workers, policy="round_robin")
    workers[0].fail(500, after=3)
    for _ in workers:
        reply = await ask(client, part(png()), stream=True, max_tokens=8, ignore_eos=True)
        assert reply.raw.endswith("[DONE]\n\n")
    calls = [call for worker in workers for call in worker.calls]
    assert len(calls) == 3
    assert len({(call.media[0].hash, call.media[0].span, len(call.media)) for call in calls}) == 1


async def test_an_unknown_family_goes_as_links_fetched_by_the_gateway(serve, unknown, origin):
    schemes = frozenset({"data", "http"})
    worker, client = await serve(unknown, link_schemes=schemes, mm_allow_private_media_hosts=True)
    await ask(client, IMAGE, part(origin.url("/a", png(RED))), part(b"clip", "video"))
    (call,) = worker.calls
    assert f"{IMAGE}{SHOT}{START}{VIDEO}{END}" in call.prompt
    assert call.prompts[0].count(worker.tokenizer.encode(IMAGE)[0]) == 1
    urls = [link.url for link in call.request.media_refs.items]
    assert urls == [data_url(png(RED)), data_url(b"clip", "video/mp4")]
    assert "options cannot be passed on" in refusal(await ask(client, part(png(), max_pixels=1024)))


@pytest.mark.parametrize(
    ("known", "options", "outcome"),
    [
        (True, {}, "tensors"),
        (True, {"mm_processing": "worker"}, "links"),
        (True, {"mm_processing": "worker", "link_schemes": frozenset()}, "refused"),
        (False, {"mm_processing": "router"}, "refused"),
        (False, {"link_schemes": frozenset()}, "refused"),
        (False, {"link_schemes": frozenset({"http"})}, "links"),
        (False, {"link_schemes": frozenset({"http"}), "mm_allowed_media_domains": ("127.0.0.1",)}, "refused"),
    ],
)
async def test_who_preprocesses(serve, qwen, unknown, origin, known, options, outcome):
    options = {"link_schemes": frozenset({"data"}), "mm_allow_private_media_hosts": True} | options
    worker, client = await serve(qwen if known else unknown, **options)
    reply = await ask(client, part(origin.url("/a", png())))
    got = [(len(call.media), len(call.request.media_refs.items)) for call in worker.calls]
    assert (reply.status, got) == {
        "tensors": (200, [(1, 0)]),
        "links": (200, [(0, 1)]),
        "refused": (400, []),
    }[outcome]


async def test_a_modality_that_the_family_lacks_goes_to_the_worker(serve, tmp_path):
    folder = write_qwen(tmp_path, model_type="llava")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<image>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(QWEN_TEMPLATE.replace(SHOT, "<image>"))
    (folder / "preprocessor_config.json").write_text("{}")
    worker, client = await serve(folder, link_schemes=frozenset({"data"}))
    await ask(client, part(png()))
    await ask(client, part(png()), part(b"clip", "video"))
    assert [(len(call.media), len(call.request.media_refs.items)) for call in worker.calls] == [
        (1, 0),
        (0, 2),
    ]


@pytest.mark.slow
def test_the_gateway_starts_without_the_decoders():
    code = "import sys, herder.server.gateway; print({'PIL', 'av'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


async def test_an_http_worker_is_passed_the_options(rig):
    worker = await rig.worker("http")
    client = await rig.gateway(worker)
    content = [{"type": "input_image", "image_url": "data:,i", "detail": "low"}]
    body = {"input": [{"role": "user", "content": content}], "mm_processor_kwargs": {"max_pixels": 9}}
    await client.post("/v1/responses", body)
    sent = worker.calls[0].request
    assert sent["messages"][0]["content"][0]["image_url"] == {"url": "data:,i", "detail": "low"}
    assert sent["mm_processor_kwargs"] == {"max_pixels": 9}


@pytest.mark.parametrize("kv_events", [True, False])
async def test_images_of_one_size_are_told_apart_in_routing(serve, kv_events):  # Field case 30
    _, client = await serve(worker_options={"kv_events": kv_events})

    async def expected_hit(colour):
        reply = await ask(client, random_text(64, 1), part(png(colour, (256, 256))), random_text(64, 2))
        explained = await client.get(f"/routing/requests/{reply.headers['x-request-id']}")
        return explained.data["expected_cached_tokens"]

    first = await expected_hit(RED)
    await asyncio.sleep(2 * EVENT_LAG_SECS * kv_events)
    assert (first, await expected_hit(BLUE), await expected_hit(RED)) == (0, 64, 208)


async def test_a_real_template_shows_an_image_in_a_tool_result(serve, tmp_path, shared_data):
    worker, client = await serve(
        write_qwen(tmp_path, (shared_data / "templates/Qwen3.5-4B.jinja").read_text())
    )
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [part(png(RED))]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [part(png(GREEN))]},
    ]
    await client.chat(messages=messages, max_tokens=1)
    assert f"<tool_response>\n{SHOT}\n</tool_response>" in worker.calls[0].prompt
    assert colours(worker.calls[0]) == [RED, GREEN]
