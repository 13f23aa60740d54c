"""The port of a worker with several ranks. Callers see one worker with data-parallel ranks, as of vLLM.

This process holds no model. It passes a request to one rank, and asks all of them what concerns all.
"""

import asyncio
import signal
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeAlias

import grpc
import msgspec
from google.protobuf.message import DecodeError
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from herder.core.errors import SetupError
from herder.settings.worker import WorkerSettings
from herder.worker.checkpoint import Checkpoint
from herder.worker.experts.ranks import Ranks
from herder.worker.rpc.listener import Listener

Context: TypeAlias = "grpc.aio.ServicerContext[bytes, bytes]"
FAREWELL_SECS = 1
CHANNEL_OPTIONS = (("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0))


async def serve_ranks(
    listener: Listener, checkpoint: Checkpoint, settings: WorkerSettings, ready: Callable[[str], None]
) -> None:
    if settings.role != "regular":
        raise SetupError(f"--role {settings.role} is not supported with --expert-parallel-size")
    async with Ranks.running(checkpoint, settings) as ranks, AsyncExitStack() as stack:
        channels = [grpc.aio.insecure_channel(address, CHANNEL_OPTIONS) for address in ranks.addresses]
        front = Front(ranks, [await stack.enter_async_context(channel) for channel in channels])
        listener.server.add_generic_rpc_handlers((front,))
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, ranks.closed.set)
        await listener.server.start()
        ready(listener.url)
        await ranks.closed.wait()
        ranks.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(front.idle.wait(), settings.shutdown_timeout)
        ranks.kill()
        await listener.server.stop(FAREWELL_SECS)


class Front(grpc.GenericRpcHandler):
    """On the wire a unary reply is a stream of one message, so every method is passed on as a stream."""

    def __init__(self, ranks: Ranks, channels: Sequence[Any]) -> None:
        self.idle = asyncio.Event()
        self.idle.set()
        self._ranks = ranks
        self._channels = channels
        self._generating = [0] * len(channels)

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any]":
        ways: dict[str, Callable[[str, bytes, Context], Awaitable[None]]] = {
            "Generate": self._generate,
            "SubscribeKvEvents": self._merge_events,
            "Abort": partial(self._ask_all, min),
            "FlushCache": partial(self._ask_all, _worst_flush),
            "HealthCheck": partial(self._ask_all, _worst_health),
            "GetCounters": partial(self._ask_all, _all_counters),
            "GetLoads": partial(self._ask_all, _all_loads),
            "GetModelInfo": partial(self._ask_all, _shortest_context),
            "GetServerInfo": partial(self._ask_all, _whole_server),
        }
        way = ways.get(details.method.rpartition("/")[2], self._pass_on)

        async def handle(request: bytes, context: Context) -> None:
            try:
                await way(details.method, request, context)
            except grpc.aio.AioRpcError as error:
                reason = error.details() or ""
                if error.code() == grpc.StatusCode.UNAVAILABLE and self._ranks.closed.is_set():
                    reason = self._ranks.failure or "The engine is shutting down"
                await context.abort(error.code(), reason)

        return grpc.unary_stream_rpc_method_handler(handle)

    async def _generate(self, method: str, message: bytes, context: Context) -> None:
        try:
            request = pb.GenerateRequest.FromString(message)
        except DecodeError:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "The message is not a GenerateRequest")
        counts = self._generating
        pinned = request.HasField("data_parallel_rank")
        rank = request.data_parallel_rank if pinned else counts.index(min(counts))
        if not 0 <= rank < len(counts):
            reason = f"data_parallel_rank is {rank}, and the ranks are 0 to {len(counts) - 1}"
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, reason)
        request.ClearField("data_parallel_rank")
        counts[rank] += 1
        self.idle.clear()
        try:
            await self._pass_on(method, request.SerializeToString(), context, rank)
        finally:
            counts[rank] -= 1
            if not any(counts):
                self.idle.set()

    async def _pass_on(self, method: str, request: bytes, context: Context, rank: int = 0) -> None:
        async with self._call(rank, method, request, context) as replies:
            async for reply in replies:
                await context.write(reply)

    async def _ask_all(
        self, merge: Callable[[list[bytes]], bytes], method: str, request: bytes, context: Context
    ) -> None:
        replies = await asyncio.gather(*(channel.unary_unary(method)(request) for channel in self._channels))
        await context.write(merge(replies))

    async def _merge_events(self, method: str, request: bytes, context: Context) -> None:
        """Each rank's batches keep their own numbers."""
        writing = asyncio.Lock()

        async def follow(rank: int) -> None:
            async with self._call(rank, method, request, context) as batches:
                async for batch in batches:
                    async with writing:
                        # Messages that are joined end to end are merged, and the later value counts.
                        await context.write(batch + common.KvEventBatch(dp_rank=rank).SerializeToString())

        await context.send_initial_metadata(())
        followers = [asyncio.create_task(follow(rank)) for rank in range(len(self._channels))]
        try:
            await asyncio.gather(*followers)
        finally:
            for follower in followers:
                follower.cancel()

    @asynccontextmanager
    async def _call(self, rank: int, method: str, request: bytes, context: Context) -> AsyncIterator[Any]:
        call = self._channels[rank].unary_stream(method)(request, metadata=context.invocation_metadata())
        try:
            yield call
        finally:
            call.cancel()


def _worst_flush(replies: list[bytes]) -> bytes:
    return min(replies, key=lambda reply: common.FlushCacheResponse.FromString(reply).success)


def _worst_health(replies: list[bytes]) -> bytes:
    return min(replies, key=lambda reply: pb.HealthCheckResponse.FromString(reply).healthy)


def _shortest_context(replies: list[bytes]) -> bytes:
    """Ranks on GPUs may have room for caches of different sizes."""
    return min(replies, key=lambda reply: pb.GetModelInfoResponse.FromString(reply).max_context_length)


def _all_counters(replies: list[bytes]) -> bytes:
    counters: Counter[str] = Counter()
    for rank, reply in enumerate(replies):
        own = msgspec.json.decode(reply, type=dict[str, int])
        counters.update(own | {f"rank_{rank}_{name}": count for name, count in own.items()})
    return msgspec.json.encode(dict(counters), order="sorted")


def _all_loads(replies: list[bytes]) -> bytes:
    whole = pb.GetLoadsResponse.FromString(b"".join(replies))
    whole.dp_rank_count = len(replies)
    for rank, load in enumerate(whole.loads):
        load.dp_rank = rank
    return bytes(whole.SerializeToString())


def _whole_server(replies: list[bytes]) -> bytes:
    whole, *others = map(pb.GetServerInfoResponse.FromString, replies)
    whole.active_requests += sum(other.active_requests for other in others)
    whole.data_parallel_size = len(replies)
    return bytes(whole.SerializeToString())
