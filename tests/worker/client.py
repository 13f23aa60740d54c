"""A worker in the test's own process, reached over a real socket with grpcio's stubs."""

import asyncio
import threading
from contextlib import asynccontextmanager

import grpc
import pytest
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from herder.settings.worker import WorkerSettings
from herder.worker.checkpoint import Checkpoint
from herder.worker.rpc.listener import Listener
from herder.worker.rpc.services import serving


def load(model, **settings):
    from herder.worker import loading

    settings = {"threads": 1, "device": "cpu", "kv_cache_memory_bytes": 2**26} | settings
    return loading.load(Checkpoint.find(str(model)), WorkerSettings(**settings))


@asynccontextmanager
async def start(model, **settings):
    served = load(model, **settings)
    listener = await Listener.bind("127.0.0.1", 0)
    address = listener.url.removeprefix("grpc://")
    async with serving(listener, served), grpc.aio.insecure_channel(address) as channel:
        yield Worker(served, channel, address)


def request(prompt, *, stream=False, request_id="r", batches=(), **sampling):
    source = {"text": prompt} if isinstance(prompt, str) else {"tokenized": {"input_ids": prompt}}
    sampling = {"temperature": 0, "max_tokens": 12} | sampling
    if batches:
        source |= {"mm_inputs": batches[0], "extra_mm_inputs": batches[1:]}
    return pb.GenerateRequest(request_id=request_id, stream=stream, sampling_params=sampling, **source)


async def failure(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    return caught.value


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


class Worker:
    def __init__(self, served, channel, address):
        self.served = served
        self.engine = served.engine
        self.channel = channel
        self.address = address
        self.stub = VllmEngineStub(channel)

    def call(self, prompt, **options):
        return self.stub.Generate(request(prompt, **options), timeout=200)

    async def replies(self, prompt, **options):
        return [reply async for reply in self.call(prompt, **options)]

    async def complete(self, prompt, **options):
        (reply,) = await self.replies(prompt, **options)
        return reply.complete

    async def tokens(self, prompt, **options):
        return list((await self.complete(prompt, **options)).output_ids)

    async def text(self, prompt, **options):
        return self.served.tokenizer.decode(await self.tokens(prompt, **options))

    async def load(self):
        return (await self.stub.GetLoads(pb.GetLoadsRequest())).loads[0]

    async def together(self, *calls):
        """Runs the calls with all of them queued before the first one's second step."""
        async with self.held():
            results = asyncio.gather(*calls)
            await until(lambda: results.done() or self.engine.load().num_total_reqs >= len(calls))
        return await results

    @asynccontextmanager
    async def held(self):
        """Steps wait on the model's thread, as long ones do. Each `release()` lets one through."""
        compute, permits = self.engine.compute, threading.Semaphore(0)

        def wait_and_compute(batch):
            assert permits.acquire(timeout=200)
            return compute(batch)

        self.engine.compute = wait_and_compute
        try:
            yield permits
        finally:
            self.engine.compute = compute
            permits.release()
