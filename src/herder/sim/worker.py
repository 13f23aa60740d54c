"""A simulated worker in this process, on a real socket.

async with SimWorker("grpc", model="m") as worker:
    worker.fail(503)  # The next call is refused,
    worker.say("Hello!")  # and its retry gets this.
    ...  # Send requests to `worker.url`.
    assert worker.calls[-1].prompt.endswith("assistant\\n")
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, Self

from herder.core.errors import SetupError
from herder.sim.answer import expected_text
from herder.sim.backend import Backend
from herder.sim.engine import SimEngine
from herder.sim.script import Failure, Hold, Piece, RawReply, Reply, Responder, Script, SimCall
from herder.sim.spec import SimSpec

POLL_SECONDS = 0.002


class Front(Protocol):
    """One with a `url` of its own, once it listens, is known by that and not by its port."""

    scheme: str

    async def listen(self, host: str, port: int) -> int: ...

    async def kill(self) -> None: ...


def url_of(scheme: str, host: str, port: int) -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _open_front(protocol: str, backend: Backend) -> Front:
    if protocol == "grpc":
        from herder.sim.grpc.front import GrpcFront

        return GrpcFront(backend)
    if protocol == "http":
        from herder.sim.openai_http.front import HttpFront

        return HttpFront(backend)
    if protocol == "zmq":
        from herder.sim.zmq.front import ZmqFront

        return ZmqFront(backend)
    raise SetupError(f"unknown protocol {protocol!r}; choose grpc, http or zmq")


class SimWorker:
    """Takes the fields of `SimSpec` as options.

    Each order applies to the next `times` calls that have none of its kind yet; with `times=None`, to
    all calls until the next order of its kind. `after` counts messages, by default one a token. On a
    prefill or encode leg, 0 is just before it hands over and 1 just after.
    """

    url: str

    def __init__(self, protocol: Literal["grpc", "http", "zmq"] = "grpc", **options: Any) -> None:
        self.protocol = protocol
        self.spec = SimSpec(**options)
        self.model = self.spec.model
        self.port = self.spec.port
        self._backend = Backend(self.spec)
        self._front: Front | None = None
        self._holds: list[Hold] = []
        self.tokenizer = self._backend.tokenizer
        self.fabric = self._backend.station.fabric
        self.engine_id = self._backend.station.engine_id
        self.calls: list[SimCall] = self._backend.calls
        """The generation, embedding and encode calls, oldest first."""

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.stop()

    async def start(self) -> None:
        """After `stop`, comes back on the same port, healthy and with an empty cache."""
        if self._front is not None:
            return
        self._backend.boot()
        front, host = _open_front(self.protocol, self._backend), self.spec.host
        try:
            self.port = await front.listen(host, self.port)
        except OSError as error:
            raise SetupError(f"cannot listen on {host}:{self.port}: {error}") from error
        self._front = front
        scheme = front.scheme + ("s" if self.spec.tls else "")
        self.url = getattr(front, "url", None) or url_of(scheme, host, self.port)

    async def stop(self) -> None:
        """As if killed: every connection is cut, with no goodbye."""
        front, self._front = self._front, None
        if front is not None:
            for call in self._backend.open_calls:
                call.outcome = "failed"
            self.fabric.drop_all_of(self.engine_id)
            await front.kill()
            await self.idle()

    # Replies.

    def say(
        self,
        content: str | Sequence[Piece] | None,
        finish_reason: str | None = None,
        *,
        cached_tokens: int | None = None,
        times: int | None = 1,
    ) -> None:
        self.script.replies.add(Reply(content, finish_reason, cached_tokens), times)

    def say_raw(
        self,
        *chunks: bytes,
        status: int = 200,
        content_type: str = "text/event-stream",
        times: int | None = 1,
    ) -> None:
        self.script.replies.add(RawReply(chunks, status, content_type), times)

    def respond(self, responder: Responder | None) -> None:
        """Asked whenever no reply is queued. If it returns None, the call gets the default answer."""
        self.script.responder = responder

    def expected(
        self,
        prompt: str | Sequence[int] | Sequence[Mapping[str, Any]],
        max_tokens: int | None = None,
        *,
        seed: int = 0,
    ) -> str:
        """The text of the default answer to a text, token ids or chat messages."""
        return expected_text(prompt, max_tokens, seed=seed, tokenizer=self.tokenizer)

    # Faults.

    def fail(
        self,
        status: int | str = 500,
        message: str = Failure.message,
        *,
        after: int | None = None,
        times: int | None = 1,
    ) -> None:
        """Answers with an HTTP status or a gRPC code's name; with `after`, in mid-stream."""
        self.script.failures.add(Failure("status", after, status, message), times)

    def die_after(self, messages: int | None, *, times: int | None = 1) -> None:
        """Cuts the connection (None: before the head), and with it the other gRPC calls on it."""
        self.script.failures.add(Failure("die", messages), times)

    def end_after(self, messages: int, *, done: bool = False, times: int | None = 1) -> None:
        """Ends the stream cleanly with no finish reason. Over HTTP, `done` adds the `[DONE]` event."""
        self.script.failures.add(Failure("end", messages, done=done), times)

    def hold(
        self, after: int = 0, *, head: bool = False, seconds: float | None = None, times: int | None = None
    ) -> Hold:
        """Withholds output, or even the head, until the result's `release()` or for `seconds`."""
        hold = Hold(None if head else after, seconds)
        self.script.holds.add(hold, times)
        self._holds.append(hold)
        return hold

    def release(self) -> None:
        """Releases every hold."""
        while self._holds:
            self._holds.pop().release()

    def freeze(self) -> None:
        """Keeps its connections but answers nothing, not even health checks."""
        self._backend.awake.clear()

    def thaw(self) -> None:
        self._backend.awake.set()

    @property
    def healthy(self) -> bool:
        return self._backend.healthy

    @healthy.setter
    def healthy(self, healthy: bool) -> None:
        self._backend.healthy = healthy

    def skip_kv_events(self, batches: int = 1, rank: int = 0) -> None:
        """Leaves a gap in the numbers of the KV event batches."""
        self.engines[rank].next_sequence += batches

    def restart_engine(self) -> None:
        """Keeps its connections, but its cache is empty and its KV events start again at 0."""
        self._backend.boot()

    def reset(self) -> None:
        """Forgets all orders and recorded calls."""
        self._backend.script = Script()
        self.calls.clear()

    # State.

    @property
    def script(self) -> Script:
        return self._backend.script

    @property
    def engine(self) -> SimEngine:
        return self._backend.engine

    @property
    def engines(self) -> Sequence[SimEngine]:
        """One for each rank."""
        return self._backend.engines

    @property
    def running(self) -> int:
        """The calls that have neither ended nor been aborted."""
        return len(self._backend.open_calls)

    @property
    def profiling(self) -> Mapping[str, object] | None:
        """The options of its profiler, while that runs."""
        return self._backend.profiling

    @property
    def kv_subscribers(self) -> int:
        return len(self._backend.subscribers)

    async def until(self, condition: Callable[[], object], seconds: float = 30) -> None:
        async with asyncio.timeout(seconds):
            while not condition():  # noqa: ASYNC110 (the condition is arbitrary, so no event marks it)
                await asyncio.sleep(POLL_SECONDS)

    async def called(self, count: int = 1, *, sent: int = 0) -> SimCall:
        """Waits for call number `count` to arrive and to be sent that many tokens."""
        await self.until(lambda: len(self.calls) >= count and len(self.calls[count - 1].sent) >= sent)
        return self.calls[count - 1]

    async def idle(self) -> None:
        await self.until(lambda: not self.running)
