"""What the engines' services share. A method that an engine's service does not declare is not served."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from datetime import UTC, datetime
from typing import Any, ClassVar

import grpc
from msgspec import structs
from smg_grpc_proto.generated import common_pb2

from herder.core.prompt import TokenIds
from herder.sim.answer import embedding_of
from herder.sim.backend import Backend
from herder.sim.grpc import kv_events
from herder.sim.grpc.exchange import Exchange
from herder.sim.script import Interrupted, Reply, SimCall, refusal
from herder.sim.sockets import cut_connections
from herder.sim.status import grpc_code
from herder.wire.bundle import bundle_chunks, pack_bundle
from herder.wire.receiver import TensorReceiver

FLUSH_RETRY_SECONDS = 0.05
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"
"""Encoded answers of `grpc.health.v1`."""


def declared(message: Any, **fields: Any) -> Any:
    """A message with those of the fields that it declares."""
    return message(**{name: fields[name] for name in fields.keys() & message.DESCRIPTOR.fields_by_name})


class SimService:
    pb: Any
    """The module of the engine's messages."""
    exchange: ClassVar[type[Exchange]]
    max_message_bytes = 256 * 2**20
    max_ping_strikes = 2
    """Pings that may come too soon before the connection is closed; 0 is any number."""
    shares_ids = False
    """Whether two running requests may have the same id."""

    def __init__(self, backend: Backend) -> None:
        self.port = 0
        self.backend = backend
        self.spec = backend.spec
        self.receiver = TensorReceiver(backend.spec.transport)
        self.started = time.time()
        self._generating: dict[asyncio.Task[None], str] = {}

    def mount(self, server: grpc.aio.Server) -> None:
        async def check(request: bytes, context: Any) -> bytes:
            return SERVING if await self.healthy() else NOT_SERVING

        handlers: Any = {"Check": grpc.unary_unary_rpc_method_handler(check)}
        health = grpc.method_handlers_generic_handler("grpc.health.v1.Health", handlers)
        server.add_generic_rpc_handlers([health])

    # Generation.

    async def Generate(self, request: Any, context: Any) -> None:
        async with self.reporting(context):
            with self.recording("Generate", request, context) as call:
                exchange = self.exchange(self.backend, call, context)
                call.prompts = [exchange.prompt()]
                call.id = request.request_id
                exchange.place()
                self._claim_id(call)
                listens = await self._ran_until_abort(exchange)
            if listens:
                with suppress(grpc.aio.BaseError):
                    await exchange.aborted()

    def _claim_id(self, call: SimCall) -> None:
        if not self.shares_ids and call.id in self._generating.values():
            raise refusal(f"Duplicate request id {call.id!r}")

    async def _ran_until_abort(self, exchange: Exchange) -> bool:
        """Generates, and says whether `Abort` cut that short."""
        call = exchange.call
        work = asyncio.create_task(self._generate(exchange))
        self._generating[work] = call.id
        try:
            await work
        except asyncio.CancelledError:
            if work in self._generating:
                raise
            call.outcome = "aborted"
            task = asyncio.current_task()
            if task is not None and task.cancelling():
                raise
            return True
        except grpc.aio.BaseError:
            call.outcome = call.outcome or "aborted"
        finally:
            self._generating.pop(work, None)
        return False

    async def _generate(self, exchange: Exchange) -> None:
        backend, call = self.backend, exchange.call
        call.media = await exchange.media(self.receiver)
        await backend.admit(call, call.prompts)
        reply = backend.script.next_reply(call)
        if not isinstance(reply, Reply):
            raise refusal("A raw reply can only be sent over HTTP", 500)
        await backend.play(call, reply, exchange.answers(reply), exchange.send)

    async def abort(self, matches: Callable[[str], bool]) -> bool:
        await self.backend.awake.wait()
        found = [work for work, id in self._generating.items() if matches(id)]
        for work in found:
            del self._generating[work]
            work.cancel()
        return bool(found)

    async def embed(self, ids: TokenIds, request: Any, context: Any) -> Any:
        async with self.reporting(context):
            with self.recording("Embed", request, context) as call:
                await self.backend.admit(call, [ids])
                await self.backend.checkpoint(call, 0)
                vector = embedding_of(ids)
                return declared(
                    self.pb.EmbedResponse,
                    request_id=request.request_id,
                    embedding=vector,
                    prompt_tokens=len(ids),
                    embedding_dim=len(vector),
                )
        return self.pb.EmbedResponse()

    @contextmanager
    def recording(self, method: str, request: Any, context: Any) -> Iterator[SimCall]:
        call = SimCall(method, request, dict(context.invocation_metadata()), self.backend.tokenizer)
        with self.backend.recording(call):
            yield call

    @asynccontextmanager
    async def reporting(self, context: Any) -> AsyncIterator[None]:
        """Ends the call as a failure within says."""
        try:
            yield
        except Interrupted as interruption:
            failure = interruption.failure
            if failure.kind == "die":
                cut_connections(self.port, int(context.peer().rpartition(":")[2]))
            if failure.kind != "end":
                code = grpc.StatusCode[grpc_code(failure.status)]
                await context.abort(code, failure.message)

    # Description and control.

    async def healthy(self) -> bool:
        await self.backend.awake.wait()
        return self.backend.healthy

    async def HealthCheck(self, request: Any, context: Any) -> Any:
        healthy = await self.healthy()
        return self.pb.HealthCheckResponse(
            healthy=healthy, message="OK" if healthy else "Engine is not alive"
        )

    async def GetModelInfo(self, request: Any, context: Any) -> Any:
        await self.backend.awake.wait()
        return declared(self.pb.GetModelInfoResponse, **self.model_info())

    def model_info(self) -> dict[str, Any]:
        spec, tokenizer = self.spec, self.backend.tokenizer
        folder = spec.tokenizer_path or str(tokenizer.folder)
        return {
            "model_path": folder,
            "tokenizer_path": folder,
            "served_model_name": spec.model,
            "is_generation": not spec.embedding_model,
            "max_context_length": spec.context_length,
            "max_req_input_len": spec.context_length,
            "vocab_size": tokenizer.vocab_size,
            "supports_vision": bool(spec.media.modalities - {"audio"}),
            "model_type": "llama",
            "architectures": ["LlamaModel" if spec.embedding_model else "LlamaForCausalLM"],
            "eos_token_ids": [] if tokenizer.eos is None else [tokenizer.eos],
            "default_sampling_params_json": json.dumps(spec.sampling_defaults)
            if spec.sampling_defaults
            else "",
        }

    async def GetServerInfo(self, request: Any, context: Any) -> Any:
        await self.backend.awake.wait()
        return declared(self.pb.GetServerInfoResponse, **self.server_info())

    def server_info(self) -> dict[str, Any]:
        return {"active_requests": len(self.backend.open_calls), "uptime_seconds": time.time() - self.started}

    @property
    def shm_namespace_id(self) -> str:
        given = self.spec.shm_namespace_id
        return self.receiver.shm_namespace_id if given is None else given

    def load(self, rank: int) -> dict[str, Any] | None:
        """The fields of a rank's `SchedulerLoad`, if the engine reports one."""
        return structs.asdict(self.backend.load(rank))

    async def loads(self, version: str, only_rank: int | None = None) -> Any:
        await self.backend.awake.wait()
        reports = (self.load(rank) for rank in range(self.spec.ranks) if only_rank in (None, rank))
        loads = [declared(self.pb.SchedulerLoad, **report) for report in reports if report]
        return self.pb.GetLoadsResponse(
            timestamp=datetime.now(UTC).isoformat(), version=version, dp_rank_count=len(loads), loads=loads
        )

    async def flushed(self, seconds: float) -> common_pb2.FlushCacheResponse:
        await self.backend.awake.wait()
        deadline = time.monotonic() + seconds
        while not self.backend.flush():
            if time.monotonic() >= deadline:
                return common_pb2.FlushCacheResponse(success=False, message="Requests are still running")
            await asyncio.sleep(FLUSH_RETRY_SECONDS)
        return common_pb2.FlushCacheResponse(success=True, message="Cache flushed")

    async def FlushCache(self, request: Any, context: Any) -> common_pb2.FlushCacheResponse:
        return await self.flushed(request.timeout_s)

    async def StartProfile(self, request: Any, context: Any) -> common_pb2.ProfileResponse:
        return await self._profile({field.name: value for field, value in request.ListFields()}, context)

    async def StopProfile(self, request: Any, context: Any) -> common_pb2.ProfileResponse:
        return await self._profile(None, context)

    async def _profile(self, options: dict[str, object] | None, context: Any) -> common_pb2.ProfileResponse:
        if not self.spec.profiler:
            await context.abort(grpc.StatusCode.UNIMPLEMENTED, "Method not implemented!")
        self.backend.profiling = options
        return common_pb2.ProfileResponse(success=True)

    async def GetTokenizer(self, request: Any, context: Any) -> None:
        await self.backend.awake.wait()
        for chunk in bundle_chunks(await asyncio.to_thread(pack_bundle, self.backend.tokenizer.folder)):
            await context.write(chunk)

    async def SubscribeKvEvents(self, request: Any, context: Any) -> None:
        await self.backend.awake.wait()
        await kv_events.publish(self.backend, self.load, request.start_sequence_number, context)
