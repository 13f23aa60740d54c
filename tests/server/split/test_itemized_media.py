"""TokenSpeed takes each image, clip and sound as an item of its own."""

import base64

import pytest
from msgspec.structs import replace

from herder.core.media import MediaSupport
from herder.engines.grpc.tokenspeed.media import itemized
from herder.wire.tensors import BadTensor
from tests.engines.media_rig import item
from tests.media.checkpoints import write_qwen_omni
from tests.media.samples import BLUE, RED, clip, data_url, png, tone
from tests.server.split.fleets import open_fleet, register

pytestmark = pytest.mark.slow

EVERYTHING = MediaSupport(modalities=frozenset({"image", "video", "audio"}), dtype="bfloat16")
PADS = {"image": "<|image_pad|>", "video": "<|video_pad|>", "audio": "<|audio_pad|>"}
SIDES = {
    "image": {"image_grid_thw"},
    "video": {"video_grid_thw", "video_second_per_grid"},
    "audio": {"feature_attention_mask", "audio_feature_lengths"},
}


@pytest.fixture(scope="module")
def omni(tmp_path_factory):
    return write_qwen_omni(tmp_path_factory.mktemp("omni"))


def image(colour, size):
    return {"type": "image_url", "image_url": {"url": data_url(png(colour, size))}}


def video(frames):
    url = data_url(clip(range(0, frames * 500, 500)), "video/mp4")
    return {"type": "video_url", "video_url": {"url": url}}


def sound():
    return {
        "type": "input_audio",
        "input_audio": {"data": base64.b64encode(tone()).decode(), "format": "wav"},
    }


def ask(client, *parts):
    return client.chat(messages=[{"role": "user", "content": list(parts)}], max_tokens=2)


@pytest.mark.parametrize("topology", ["single", "epd"])
async def test_five_items_arrive_in_prompt_order(rig, omni, topology):
    options = {"tokenizer": omni, "vision": EVERYTHING}
    fleet = await open_fleet(rig, "tokenspeed-grpc", topology, options=options)

    reply = await ask(fleet.client, video(4), image(RED, (64, 64)), sound(), image(BLUE, (96, 64)), video(8))

    assert reply.status == 200, reply.raw
    (call,) = fleet.calls("prefill" if topology == "epd" else "regular")
    assert [each.modality for each in call.media] == ["video", "image", "audio", "image", "video"]
    assert len({each.hash for each in call.media}) == 5
    encoded = call.media if topology == "single" else [each.media[0] for each in fleet.calls("encode")]
    inputs = {each.hash: each.encoder_input for each in encoded}
    for each in call.media:
        (run,), tensor = each.ranges, inputs[each.hash]
        pads = call.tokenizer.decode(call.prompt_ids[run.offset - 1 : run.offset + run.length + 1])
        assert pads.count(PADS[each.modality]) == run.length
        assert run.length == (13 if each.modality == "audio" else tensor.shape[0] // 4)
        assert (tensor.dtype, each.side_tensors.keys()) == ("bfloat16", SIDES[each.modality])
    assert [each.span.offset for each in call.media] == sorted(each.span.offset for each in call.media)


def test_conflicting_placeholder_ids_are_refused():
    with pytest.raises(BadTensor, match="image items have conflicting placeholder ids: 7 and 9"):
        itemized([item(0), replace(item(1, place=1), placeholder_token=9)], "float32")


@pytest.mark.parametrize("role", ["regular", "encode"])
async def test_no_worker_is_offered_a_modality_that_it_cannot_serve(rig, omni, role):
    options = {"tokenizer": omni, "vision": EVERYTHING}
    topology = "epd" if role == "encode" else "single"
    policies = {"policy": "round_robin", "encode_policy": "round_robin"}
    fleet = await open_fleet(rig, "tokenspeed-grpc", topology, options=options, **policies)
    images_only = options | {"vision": replace(EVERYTHING, modalities=frozenset({"image"}))}
    deaf = await rig.worker(runtime="tokenspeed", role=role, fabric=fleet.fabric, **images_only)
    await register(fleet.client, deaf, role)
    await fleet.client.until_statuses(*["ready"] * (len(fleet.workers) + 1))

    for part in [sound()] * 3 + [image(RED, (64, 64))] * 2:
        assert (await ask(fleet.client, part)).status == 200

    assert [each.modality for call in deaf.calls for each in call.media] == ["image"]


async def test_a_modality_that_no_worker_serves_is_named(rig, omni):
    fleet = await open_fleet(rig, "tokenspeed-grpc", "single", options={"tokenizer": omni, "vision": True})

    reply = await ask(fleet.client, sound())

    assert (reply.status, "take no audio input" in reply.raw, fleet["regular"].calls) == (400, True, [])
