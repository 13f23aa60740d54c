import asyncio

import numpy as np
import pytest
from msgspec import structs
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from herder.core.errors import Fault, WorkerError
from herder.core.media import MediaLink, MediaSupport
from herder.engines.grpc.vllm.media import media_support
from herder.sim.spec import VISION
from herder.wire import herder_service
from herder.wire.tensors import BadTensor, to_array
from tests.engines.media_rig import adapter_for, assert_received, item, path_of, tensor_of


@pytest.fixture
def connect(rig):
    async def connect(vision=True):
        worker = await rig.worker(vision=vision)
        return worker, await rig.stack.enter_async_context(adapter_for(worker.url))

    return connect


@pytest.mark.parametrize(
    ("server", "expected"),
    [
        ({}, {}),
        ({"multimodal_encoder_dtype": "torch.bfloat16"}, {"dtype": "bfloat16"}),
        ({"multimodal_encoder_dtype": "float8_e4m3fn"}, {}),
        ({"multimodal_encoder_dtype": "float16", "mm_device_do_normalize": True}, {"dtype": "uint8"}),
        ({"mm_item_limits": "image=8, video=2"}, {"item_limits": (("image", 8), ("video", 2))}),
        ({"mm_item_limits": "image=3"}, {"item_limits": (("image", 3),), "modalities": {"image"}}),
        ({"mm_item_limits": "image=many"}, {}),
        ({"mm_encoder_budget": 2048}, {"encoder_budget": 2048}),
        ({"mm_media_ref_schemes": "http"}, {}),
        ({"mm_processor": "redis", "mm_media_ref_schemes": "HTTP, data"}, {"link_schemes": {"http", "data"}}),
    ],
)
def test_what_a_worker_takes(server, expected):
    info = pb.GetServerInfoResponse(**server)

    assert media_support(pb.GetModelInfoResponse(supports_vision=True), info) == structs.replace(
        VISION, **expected
    )
    assert media_support(pb.GetModelInfoResponse(), info) == MediaSupport()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "uint8"])
async def test_mixed_items_arrive_in_prompt_order_and_in_the_workers_dtype(connect, dtype):
    worker, adapter = await connect(structs.replace(VISION, dtype=dtype))
    items = [item(1, (8, 48)), item(2, (300, 1536), "video", place=1), item(3, (20, 48), place=2)]

    await adapter.send(*items)

    assert_received(worker.calls[0], *items, dtype=dtype)
    images, (videos,) = worker.calls[0].request.mm_inputs, worker.calls[0].request.extra_mm_inputs
    assert (images.modality, videos.modality) == (common_pb2.IMAGE, common_pb2.VIDEO)
    assert dict(images.flat_keys) == {"pixel_values": "patches_per_image"}
    assert dict(videos.flat_keys) == {"pixel_values": "patches_per_video"}
    assert set(images.batched_keys) == set(images.keep_on_cpu_keys) == {"image_grid_thw", "patches_per_image"}
    assert path_of(worker.calls[0]) == "inline"
    assert adapter.count("smg_mm_tensors_total", "inline") == 6


async def test_stacked_items_are_padded_to_the_most_tiles(connect):
    worker, adapter = await connect(structs.replace(VISION, dtype="uint8"))
    few, many = (
        item(place, shape, place=place, flat=False, encoder_key="images")
        for place, shape in enumerate([(1, 2, 4, 5), (1, 3, 4, 5)])
    )

    await adapter.send(few, many)

    batch = worker.calls[0].request.mm_inputs
    assert (batch.encoder_input_key, set(batch.batched_keys)) == ("images", {"images", "image_grid_thw"})
    expected = np.zeros((2, 3, 4, 5), np.uint8)
    expected[:1, :2] = to_array(few.encoder_input.tensor("uint8"))
    expected[1:] = to_array(many.encoder_input.tensor("uint8"))
    assert (tuple(batch.pixel_values.shape), batch.pixel_values.inline) == (
        expected.shape,
        expected.tobytes(),
    )


async def test_stacked_images_of_different_sizes_are_refused(connect):
    worker, adapter = await connect()
    shapes = [(1, 3, 2, 5), (1, 3, 4, 3)]

    with pytest.raises(BadTensor, match="one size"):
        await adapter.send(
            *(item(place, shape, place=place, flat=False) for place, shape in enumerate(shapes))
        )

    assert not worker.calls


@pytest.mark.parametrize("tiles", [(1, 1), (3, 2)])
async def test_a_side_tensor_with_a_row_for_each_tile_is_flat(connect, tiles):
    worker, adapter = await connect()
    items = [
        item(
            place,
            (count, 3, 4, 4),
            place=place,
            side_tensors={"mask": tensor_of(np.full((count, 4, 4), place))},
        )
        for place, count in enumerate(tiles)
    ]

    await adapter.send(*items)

    assert_received(worker.calls[0], *items)
    assert worker.calls[0].request.mm_inputs.flat_keys["mask"] == "patches_per_image"


async def test_items_that_cannot_form_a_batch_are_not_sent(connect):
    worker, adapter = await connect()

    with pytest.raises(BadTensor, match="differ in their layout"):
        await adapter.send(item(1), item(2, place=1, side_tensors={}))

    assert not worker.calls


async def test_a_message_over_the_workers_limit_is_not_sent(connect, monkeypatch):
    monkeypatch.setattr(herder_service, "PROTOBUF_MAX_BYTES", 100_000)
    worker, adapter = await connect()

    with pytest.raises(WorkerError, match="the worker takes 100,000 inline") as raised:
        await adapter.send(item())

    assert (raised.value.status, raised.value.fault, worker.calls) == (413, Fault.CLIENT, [])


async def test_links_go_as_media_refs(connect):
    worker, adapter = await connect(structs.replace(VISION, link_schemes=frozenset({"data"})))
    links = [MediaLink("video", "data:video/mp4;base64,AA", "a", 0), MediaLink("image", "data:,b", "b", 1)]

    await adapter.send(links=links)

    request = worker.calls[0].request
    assert [(each.modality, each.url) for each in request.media_refs.items] == [
        (common_pb2.VIDEO, links[0].url),
        (common_pb2.IMAGE, links[1].url),
    ]
    assert not request.HasField("mm_inputs")


async def test_large_messages_share_a_connection_with_small_ones(connect):
    worker, adapter = await connect()
    large = [item(seed, (2000, 1536)) for seed in range(3)]

    await asyncio.gather(*map(adapter.send, large), *(adapter.send() for _ in range(20)))

    calls = {call.media[0].hash: call for call in worker.calls if call.media}
    for each in large:
        assert_received(calls[each.hash], each)
