"""Aborts, overload, health and flushing."""

import asyncio
import threading

import grpc
import pytest
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from herder.worker.rpc import requests
from tests.worker.client import failure, request, start, until
from tests.worker.models import random_prompt

pytestmark = pytest.mark.slow

PROMPT = random_prompt(40)
LONG = {"max_tokens": 400, "ignore_eos": True}
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"


async def queued(worker, count):
    await until(lambda: worker.engine.load().num_total_reqs == count)


async def health(worker):
    own = await worker.stub.HealthCheck(pb.HealthCheckRequest(), timeout=60)
    return own.healthy, await worker.channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=60)


@pytest.mark.parametrize("stream", [False, True])
async def test_cancelling_frees_running_and_waiting_requests_during_a_step(tiny, reference, stream):
    async with start(tiny, max_num_seqs=1) as worker:
        async with worker.held():
            calls = [worker.call(PROMPT, stream=stream, **LONG) for _ in range(2)]
            await queued(worker, 2)
            load = await worker.load()
            assert (load.num_running_reqs, load.num_waiting_reqs) == (1, 1)
            assert (load.num_used_tokens, load.num_waiting_uncached_tokens) == (48, 40)
            for call in calls:
                call.cancel()
            await until(lambda: not worker.engine.places)
            assert worker.engine.pool.used == (await worker.load()).num_total_reqs == 0
        assert await worker.tokens(PROMPT) == reference.greedy(PROMPT, 12)


async def test_abort_ends_every_choice_of_the_named_request_only(worker):
    async with worker.held() as steps:
        call = worker.call(PROMPT, stream=True, request_id="a", n=2, **LONG)
        await queued(worker, 2)
        other = asyncio.create_task(worker.complete(PROMPT, request_id="ab", ignore_eos=True))
        await queued(worker, 3)
        steps.release()
        assert len((await call.read()).chunk.token_ids) == 1
        await worker.stub.Abort(pb.AbortRequest(request_ids=["a", "unknown"]))
        rest = [await call.read() for _ in range(4)]
        ends = [(reply.complete.index, reply.complete.finish_reason) for reply in rest[1::2]]
        assert ends == [(0, "abort"), (1, "abort")]
    assert (await other).finish_reason == "length"
    assert worker.engine.pool.used == 0


async def test_an_abort_that_arrives_while_the_request_is_parsed_is_not_lost(worker, monkeypatch):
    read, go = requests.read_generate, threading.Event()
    monkeypatch.setattr(requests, "read_generate", lambda *arguments: go.wait(60) and read(*arguments))
    reply = asyncio.create_task(worker.complete(PROMPT, request_id="a"))
    await until(lambda: worker.engine.places)
    await worker.stub.Abort(pb.AbortRequest(request_ids=["a"]))
    go.set()
    assert ((await reply).finish_reason, (await reply).output_ids) == ("abort", [])


async def test_a_reader_that_takes_nothing_holds_no_blocks_and_loses_nothing(worker):
    options = {"stream": True, "n": 4, "logprobs": 20, "max_tokens": 100, "ignore_eos": True}
    small_window = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    async with grpc.aio.insecure_channel(worker.address, small_window) as channel:
        stalled = VllmEngineStub(channel).Generate(request(PROMPT, **options), timeout=200)
        chunks = [(await stalled.read()).chunk]
        await queued(worker, 0)
        assert worker.engine.pool.used == 0
        while (reply := await stalled.read()) is not grpc.aio.EOF:
            chunks.append(reply.chunk)
    assert max(len(chunk.token_ids) for chunk in chunks) > 10
    expected = await worker.tokens(PROMPT, max_tokens=100, ignore_eos=True)
    for index in range(4):
        assert [token for chunk in chunks if chunk.index == index for token in chunk.token_ids] == expected


async def test_frequent_pings_on_an_idle_connection_are_answered(worker):
    def frame(kind, flags=0, payload=b""):
        return len(payload).to_bytes(3) + bytes([kind, flags, 0, 0, 0, 0]) + payload

    settings, ping, ack = 4, 6, 1
    host, port = worker.address.split(":")
    reader, writer = await asyncio.open_connection(host, port)
    writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(settings))
    for number in range(10):
        writer.write(frame(ping, payload=number.to_bytes(8)))
        await reader.readuntil(frame(ping, ack, number.to_bytes(8)))
    writer.close()


async def test_a_full_queue_refuses_and_recovers(tiny):
    async with start(tiny, max_num_queued_reqs=3) as worker:
        async with worker.held():
            admitted = asyncio.create_task(worker.replies(PROMPT, n=2))
            await queued(worker, 2)
            assert (await failure(worker.replies(PROMPT, n=2))).code() == grpc.StatusCode.RESOURCE_EXHAUSTED
            assert await health(worker) == (True, SERVING)
        await admitted
        assert len(await worker.replies(PROMPT, n=3)) == 3


async def test_a_crash_fails_every_request_and_turns_health_off(tiny):
    async with start(tiny, max_num_seqs=1) as worker:
        watch = worker.channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
        assert await watch.read() == SERVING
        async with worker.held():
            errors = asyncio.gather(*(failure(worker.replies(PROMPT, **LONG)) for _ in range(2)))
            await queued(worker, 2)
            worker.engine.scheduler.schedule = lambda: 1 / 0
        for error in (*await errors, await failure(worker.replies(PROMPT))):
            assert error.code() == grpc.StatusCode.UNAVAILABLE
            assert "ZeroDivisionError" in error.details()
        assert await health(worker) == (False, NOT_SERVING)
        assert await watch.read() == NOT_SERVING


async def test_a_crash_on_the_models_thread_is_noticed_too(worker):
    worker.engine.compute = lambda spans: 1 / 0
    assert (await failure(worker.replies(PROMPT))).code() == grpc.StatusCode.UNAVAILABLE
    assert await health(worker) == (False, NOT_SERVING)


async def test_flush_waits_for_running_requests(worker):
    def flush(timeout):
        return worker.stub.FlushCache(common.FlushCacheRequest(timeout_s=timeout))

    async with worker.held():
        running = asyncio.create_task(worker.tokens(PROMPT))
        await queued(worker, 1)
        assert not (await flush(0)).success
        assert (await failure(flush(0.05))).code() == grpc.StatusCode.DEADLINE_EXCEEDED
        assert (await failure(flush(float("nan")))).code() == grpc.StatusCode.INVALID_ARGUMENT
        patient = flush(100)
    await running
    assert (await patient).success
    assert [(await worker.complete(PROMPT)).cached_tokens for _ in range(2)] == [0, 32]
    assert (await worker.load()).cache_hit_rate == pytest.approx(32 / 120)
