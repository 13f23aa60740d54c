import asyncio
import hashlib
import io
import zipfile
from contextlib import asynccontextmanager, suppress

import grpc
import pytest
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from herder.core.errors import SetupError
from herder.sim.answer import embedding_of, logprob_of
from herder.sim.worker import SimWorker

PROMPT = list(range(40))
Code = grpc.StatusCode


@asynccontextmanager
async def connected(**options):
    async with SimWorker("grpc", **options) as worker:
        quick = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.use_local_subchannel_pool", 1)]
        async with grpc.aio.insecure_channel(f"127.0.0.1:{worker.port}", quick) as channel:
            yield worker, VllmEngineStub(channel)


@pytest.fixture
async def pair():
    async with connected(kv_events=True) as pair:
        yield pair


def generate(stub, ids=PROMPT, stream=True, **sampling):
    request = pb.GenerateRequest(
        request_id="r", tokenized={"input_ids": ids}, sampling_params=sampling, stream=stream
    )
    return stub.Generate(request, wait_for_ready=True, timeout=60)


async def read(call):
    """The messages, and the status that ended them."""
    messages = []
    try:
        async for message in call:
            messages.append(getattr(message, message.WhichOneof("response")))
    except grpc.aio.AioRpcError as error:
        return messages, error.code()
    return messages, Code.OK


async def next_events(stream):
    while (batch := await stream.read()).load.load_only:
        pass
    return batch


async def test_a_stream_ends_with_its_last_delta_again(pair):
    worker, stub = pair
    (*chunks, complete), _ = await read(generate(stub, max_tokens=5, logprobs=2, prompt_logprobs=0))
    ids = [id for chunk in chunks for id in chunk.token_ids]
    assert worker.tokenizer.decode(ids) == worker.expected(PROMPT, 5)
    assert {(chunk.completion_tokens, chunk.prompt_tokens) for chunk in chunks} == {(1, 40)}
    assert (list(complete.output_ids), complete.completion_tokens) == (ids[-1:], 1)
    assert complete.finish_reason == "length"
    assert list(chunks[1].output_logprobs.token_logprobs) == [logprob_of(ids[1])]
    assert chunks[1].output_logprobs.top_logprobs[0].token_ids[0] == ids[1]
    assert [len(chunk.input_logprobs.token_ids) for chunk in chunks] == [40, 0, 0, 0, 0]
    assert not chunks[0].input_logprobs.token_logprobs[0].HasField("value")
    (call,) = worker.calls
    assert (call.prompt_ids, call.sent, call.outcome) == (PROMPT, ids, "ended")


async def test_without_streaming_each_choice_is_one_complete(pair):
    worker, stub = pair
    await read(generate(stub))
    completes, _ = await read(generate(stub, stream=False, max_tokens=3, n=2, seed=7))
    assert [(each.index, each.completion_tokens, each.cached_tokens) for each in completes] == [
        (0, 3, 32),
        (1, 3, 32),
    ]
    texts = [worker.tokenizer.decode(each.output_ids) for each in completes]
    assert texts == [worker.expected(PROMPT, 3, seed=seed) for seed in (7, 8)]


async def test_scripts_come_from_the_queue_and_then_the_responder(pair):
    worker, stub = pair
    worker.fail("RESOURCE_EXHAUSTED")
    worker.say([5, [], [6, 7]], "error")
    worker.respond(lambda call: call.prompt.upper())
    assert await read(generate(stub)) == ([], Code.RESOURCE_EXHAUSTED)
    (*chunks, complete), _ = await read(generate(stub))
    assert ([list(chunk.token_ids) for chunk in chunks], complete.finish_reason) == (
        [[5], [], [6, 7]],
        "error",
    )
    (complete,), _ = await read(generate(stub, worker.tokenizer.encode("hi"), stream=False))
    assert worker.tokenizer.decode(complete.output_ids) == "HI<|im_end|>"


@pytest.mark.parametrize(
    ("order", "code"),
    [
        (lambda worker: worker.die_after(3), Code.UNAVAILABLE),
        (lambda worker: worker.end_after(3), Code.OK),
        (lambda worker: worker.fail(500, after=3), Code.INTERNAL),
    ],
)
async def test_a_stream_breaks_after_three_tokens_once(pair, order, code):
    worker, stub = pair
    order(worker)
    # grpcio's client drops unread messages when its connection breaks, so they are read first.
    hold = worker.hold(after=3)
    stream = generate(stub)
    assert [len((await stream.read()).chunk.token_ids) for _ in range(3)] == [1, 1, 1]
    hold.release()
    assert (await stream.code(), len(worker.calls[0].sent)) == (code, 3)
    # The client may not have seen yet that its connection is gone.
    with suppress(grpc.aio.AioRpcError):
        await stub.HealthCheck(pb.HealthCheckRequest(), wait_for_ready=True)
    await stub.HealthCheck(pb.HealthCheckRequest(), wait_for_ready=True)
    assert (await read(generate(stub)))[0][-1].finish_reason == "stop"
    assert [call.outcome for call in worker.calls] == ["failed", "ended"]


@pytest.mark.parametrize(
    ("ids", "sampling"),
    [
        ([], {}),
        ([10**6], {}),
        ([1] * 32768, {}),
        ([1], {"max_tokens": 0}),
        ([1], {"logprobs": 21}),
        ([1], {"n": 2**32 - 1}),
    ],
)
async def test_bad_requests_are_invalid_arguments(pair, ids, sampling):
    assert await read(generate(pair[1], ids, **sampling)) == ([], Code.INVALID_ARGUMENT)


@pytest.mark.parametrize("by_rpc", [False, True])
async def test_a_held_call_is_aborted(pair, by_rpc):
    worker, stub = pair
    worker.hold(after=2)
    stream = generate(stub, max_tokens=10_000)
    call = await worker.called(sent=2)
    assert (await stub.GetLoads(pb.GetLoadsRequest())).loads[0].num_running_reqs == worker.running == 1
    if by_rpc:
        await stub.Abort(pb.AbortRequest(request_ids=["r"]))
        assert (await read(stream))[0][-1].finish_reason == "abort"
    else:
        stream.cancel()
    await worker.idle()
    assert (call.aborted, len(call.sent), worker.engine.running) == (True, 2, 0)


async def test_calls_that_share_an_id_are_all_aborted(pair):
    worker, stub = pair
    worker.hold()
    streams = [generate(stub) for _ in range(2)]
    await worker.called(2)
    await stub.Abort(pb.AbortRequest(request_ids=["r"]))
    assert [(await read(stream))[0][-1].finish_reason for stream in streams] == ["abort"] * 2


async def test_it_comes_back_on_its_port_with_an_empty_cache(pair):
    worker, stub = pair
    url = worker.url
    worker.hold(after=1, times=1)
    stream = generate(stub)
    await stream.read()
    await worker.stop()
    with pytest.raises(grpc.aio.AioRpcError) as cut:
        await stream.read()
    assert (cut.value.code(), worker.calls[0].outcome) == (Code.UNAVAILABLE, "failed")
    await worker.start()
    assert ((await read(generate(stub)))[0][0].cached_tokens, worker.url) == (0, url)


async def test_a_frozen_worker_answers_nothing_until_it_thaws(pair):
    worker, stub = pair
    worker.freeze()
    health = asyncio.ensure_future(stub.HealthCheck(pb.HealthCheckRequest()))
    reading = asyncio.create_task(read(generate(stub)))
    await worker.called()
    assert not (await asyncio.wait([health, reading], timeout=0.05))[0]
    worker.healthy = False
    worker.thaw()
    assert ((await health).healthy, (await reading)[1]) == (False, Code.OK)


async def test_kv_events_with_a_gap_and_a_restart(pair):
    worker, stub = pair
    stream = stub.SubscribeKvEvents(common_pb2.SubscribeKvEventsRequest())
    await stream.initial_metadata()
    await read(generate(stub, range(20)))
    first = await next_events(stream)
    (block,) = first.events[0].stored.blocks
    assert (first.sequence_number, list(block.token_ids)) == (0, list(range(16)))
    heartbeat = await stream.read()
    assert (heartbeat.sequence_number, heartbeat.load.load_only, len(heartbeat.events)) == (0, True, 0)

    worker.skip_kv_events(3)
    await read(generate(stub))
    second = await next_events(stream)
    assert (second.sequence_number, second.events[0].stored.parent_block_hash) == (4, block.block_hash)

    worker.restart_engine()
    assert (await stub.FlushCache(common_pb2.FlushCacheRequest())).success
    third = await next_events(stream)
    assert (third.sequence_number, third.events[0].WhichOneof("data")) == (0, "cleared")


@pytest.mark.parametrize(("on", "code"), [(False, Code.UNIMPLEMENTED), (True, Code.OUT_OF_RANGE)])
async def test_kv_events_cannot_be_replayed(on, code):
    async with connected(kv_events=on) as (_, stub):
        assert (
            await stub.SubscribeKvEvents(common_pb2.SubscribeKvEventsRequest(start_sequence_number=1)).code()
            == code
        )


async def test_it_describes_itself_embeds_and_sends_its_tokenizer():
    async with connected(model="m", chat_template="mine", embedding_model=True) as (worker, stub):
        info = await stub.GetModelInfo(pb.GetModelInfoRequest())
        assert (info.served_model_name, info.is_generation) == ("m", False)
        assert list(info.eos_token_ids) == [worker.tokenizer.eos]
        embedded = await stub.Embed(pb.EmbedRequest(tokenized={"input_ids": PROMPT}))
        assert list(embedded.embedding) == embedding_of(PROMPT)
        assert await read(generate(stub)) == ([], Code.INVALID_ARGUMENT)
        chunks = [chunk async for chunk in stub.GetTokenizer(common_pb2.GetTokenizerRequest())]
    bundle = b"".join(chunk.data for chunk in chunks)
    assert chunks[-1].sha256 == hashlib.sha256(bundle).hexdigest()
    assert b'"chat_template": "mine"' in zipfile.ZipFile(io.BytesIO(bundle)).read("tokenizer_config.json")


async def test_tls(certificate):
    authority, tls = certificate
    credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    async with (
        SimWorker("grpc", tls=tls) as worker,
        grpc.aio.secure_channel(worker.url.removeprefix("grpcs://"), credentials) as channel,
    ):
        assert (await VllmEngineStub(channel).HealthCheck(pb.HealthCheckRequest())).healthy


@pytest.mark.parametrize("protocol", ["grpc", "http"])
async def test_a_port_in_use_is_named(pair, protocol):
    with pytest.raises(SetupError, match=f"127.0.0.1:{pair[0].port}"):
        await SimWorker(protocol, port=pair[0].port).start()
