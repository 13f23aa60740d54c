"""What a vision worker says that it takes, and what it does with anything else."""

import io
import zipfile
from dataclasses import replace

import grpc
import numpy as np
import pytest
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from herder.wire import shm
from herder.wire.herder_service import GET_CAPABILITIES, WorkerCapabilities
from herder.worker import stepper
from herder.worker.rpc import media
from tests.worker.client import failure, start, until
from tests.worker.models import random_prompt as text
from tests.worker.vision_prompts import Prompt, complete, tokens

pytestmark = pytest.mark.slow


def misfits(model):
    image = model.image(2, 2, seed=9)
    yield replace(image, tokens=image.tokens + 1), "placeholders"
    yield replace(image, pieces=image.pieces + 1), "placeholders"
    yield replace(image, pieces=2 * image.pieces, tokens=image.tokens // 2), "placeholders"
    yield replace(image, pixels=image.pixels[..., :-1]), "shape"
    yield replace(image, pixels=image.pixels[:, None]), "shape"
    yield replace(image, pixels=image.pixels.astype("uint8")), "uint8"
    yield replace(image, hash="f" * 257), "hash"
    yield replace(image, pixels=image.pixels * np.float32("nan")), "not numbers"
    if not model.gridded:
        yield replace(image, modality="video"), "no video"
        yield replace(image, sides={"pixel_attention_mask": np.ones((4, 64), "uint8")}), "mask"
        return
    yield replace(image, sides={}), "image_grid_thw"
    yield replace(image, modality="video"), "video_grid_thw"
    for grid in ([1.0, 4.0, 4.0], [4, 4]):
        array = np.array([grid], "float32" if len(grid) == 3 else "int64")
        yield replace(image, sides={"image_grid_thw": array}), "three integers"
    for grid in ([1, 1, 16], [1, -4, -4], [0, 4, 4], [2, 2, 4], [1, 4, 6], [1, 2**62, 2**62]):
        yield replace(image, sides={"image_grid_thw": np.array([grid])}), "grid"


async def test_a_misfit_fails_its_own_request_alone(vision):
    good = Prompt(text(4), vision.image(2, 2, seed=9), text(3))
    expected = vision.greedy(good)
    async with start(vision.folder, kv_block_size=2, mm_embedding_cache_bytes=0) as worker:
        for item, cause in misfits(vision):
            bad = Prompt(text(4), item, text(3))
            error = await failure(complete(worker, bad))
            assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
            assert f"the {item.modality} at token 4" in error.details()
            assert cause in error.details()
        assert await tokens(worker, good) == expected


async def test_a_failing_encoder_spares_the_rest_of_the_step(qwen, monkeypatch):
    fine, spoiled, huge = (qwen.image(2, 2, seed) for seed in range(3))
    spoiled.pixels[3, 5] = np.inf
    good = Prompt(text(2), fine)
    async with start(qwen.folder) as worker:
        family = worker.served.vision.encoder.family
        encode = family.encode

        def encode_or_run_out(pieces):
            if pieces[0].item.hash == huge.hash:
                raise RuntimeError("out of memory")
            return encode(pieces)

        monkeypatch.setattr(family, "encode", encode_or_run_out)
        _, *errors, answer = await worker.together(
            worker.tokens(text(5)),
            *(failure(complete(worker, Prompt(item))) for item in (spoiled, huge)),
            tokens(worker, good),
        )
        assert worker.engine.pool.used == 0
    assert [error.code() for error in errors] == [grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.INTERNAL]
    assert answer == qwen.greedy(good)


async def test_malformed_batches_are_refused(qwen, monkeypatch):
    monkeypatch.setattr(media, "MAX_ITEMS", 2)
    image = qwen.image(2, 2)
    prompt = Prompt(text(4), image, text(3))
    (short,) = prompt.batches()
    short.pixel_values.inline = short.pixel_values.inline[:-1]
    async with start(qwen.folder) as worker:
        calls = {
            "bytes": worker.complete(prompt.ids, batches=[short]),
            "past the prompt": worker.complete(prompt.ids[:6], batches=prompt.batches()),
            "overlap": worker.complete(prompt.ids, batches=prompt.batches() * 2),
            "truncate_prompt_tokens": complete(worker, prompt, truncate_prompt_tokens=10),
            "limit is 2": complete(worker, Prompt(*[image] * 3)),
        }
        for cause, call in calls.items():
            error = await failure(call)
            assert (error.code(), cause in error.details()) == (grpc.StatusCode.INVALID_ARGUMENT, True), cause
        assert await tokens(worker, prompt, truncate_prompt_tokens=100) == qwen.greedy(prompt)


async def test_a_reference_that_cannot_be_followed_is_not_the_callers_fault(qwen):
    prompt = Prompt(qwen.image(1, 1))
    (batch,) = prompt.batches()
    batch.pixel_values.shm.CopyFrom(common.ShmHandle(name=f"{shm.PREFIX}never-written", nbytes=4 * 1536 * 4))
    async with start(qwen.folder) as worker:
        error = await failure(worker.complete(prompt.ids, batches=[batch]))
    assert error.code() == grpc.StatusCode.FAILED_PRECONDITION


async def test_the_pixels_of_open_requests_are_bounded(qwen, monkeypatch):
    prompt = Prompt(qwen.image(2, 2))
    monkeypatch.setattr(stepper, "MAX_MEDIA_BYTES", qwen.image(2, 3).pixels.nbytes)
    async with start(qwen.folder) as worker:
        async with worker.held():
            first = worker.call(prompt.ids, batches=prompt.batches())
            await until(lambda: worker.engine.load().num_total_reqs)
            assert (await failure(complete(worker, prompt))).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert [reply.complete.output_ids async for reply in first] == [await tokens(worker, prompt)]
        error = await failure(complete(worker, Prompt(qwen.image(3, 3))))
        assert error.code() == grpc.StatusCode.INVALID_ARGUMENT


async def describe(worker):
    return (
        await worker.stub.GetModelInfo(pb.GetModelInfoRequest()),
        await worker.stub.GetServerInfo(pb.GetServerInfoRequest()),
        WorkerCapabilities.decode(await worker.channel.unary_unary(GET_CAPABILITIES)(b"")),
    )


async def test_a_vision_worker_describes_itself(vision):
    async with start(vision.folder, dtype="bfloat16") as worker:
        model, server, capabilities = await describe(worker)
        chunks = [chunk.data async for chunk in worker.stub.GetTokenizer(common.GetTokenizerRequest())]
        assert len(await tokens(worker, Prompt(vision.image(1, 2)), ignore_eos=True)) == 12
    assert (model.supports_vision, model.vocab_size) == (True, vision.config.text_config.vocab_size)
    assert (server.multimodal_encoder_dtype, server.mm_device_do_normalize) == ("bfloat16", False)
    assert server.mm_item_limits == ("image=999,video=999" if vision.gridded else "image=999")
    assert (server.shm_namespace_id, capabilities.supports_rdma_pull) == (shm.namespace_id(), False)
    processors = {path.name for path in vision.folder.glob("*processor_config.json")}
    assert len(processors) == 2
    assert processors <= set(zipfile.ZipFile(io.BytesIO(b"".join(chunks))).namelist())


async def test_a_text_worker_offers_no_media_and_starts_no_puller(tiny):
    async with start(tiny, multimodal_tensor_transport="rdma") as worker:
        model, server, capabilities = await describe(worker)
    assert not any([model.supports_vision, server.mm_item_limits, server.shm_namespace_id])
    assert not capabilities.supports_rdma_pull
