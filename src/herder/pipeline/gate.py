"""What every request that reaches a worker passes through: the drain, its deadline and the limits."""

import asyncio
import math
import time
from types import TracebackType

from herder.core.call import Call
from herder.core.errors import HerderError, Unavailable
from herder.core.events import Usage
from herder.core.metrics import Metrics
from herder.core.reloader import Reloader
from herder.core.request import Request
from herder.peers.ledger import Tokens
from herder.peers.limits import Limits
from herder.pipeline.admission import Admission, Lane
from herder.pipeline.tenants.estimate import estimate_tokens
from herder.pipeline.tenants.quotas import Quotas
from herder.pipeline.tenants.usage import UsageRecords
from herder.settings.gateway import GatewaySettings

LEAST_SWEEP_SECS = 0.01
UNUSED = Usage()


class Gate:
    """One timer serves all deadlines, since nearly every request ends long before its own."""

    def __init__(
        self, settings: GatewaySettings, metrics: Metrics, limits: Limits, reloader: Reloader
    ) -> None:
        self._timeout = settings.request_timeout_secs
        self.admission = Admission(settings, metrics, limits)
        self.quotas = (
            Quotas(settings, limits, reloader, metrics) if settings.tenant_rate_limit_enabled else None
        )
        self.usage = UsageRecords(metrics, settings.usage_log)
        self.open: dict[Passage, float] = {}
        """With their deadlines."""
        self._timer: asyncio.TimerHandle | None = None
        self._next_sweep = math.inf
        self._closed = False
        self.draining = False

    def admit(self, call: Call, model: str | None = None, prompt: Request | int = 0) -> "Passage":
        """For `async with`. `prompt` is the request, or the bytes of its text."""
        if self.draining:
            self.refuse_if_draining()
        if call.deadline < self._next_sweep:
            self._sweep_at(call.deadline)
        return Passage(self, call, model or "", prompt)

    def refuse_if_draining(self) -> None:
        if self.draining:
            raise Unavailable("The gateway is shutting down", code="draining", retry_after=1)

    def expire_all(self) -> None:
        """Ends the open requests now, each with its API's own error."""
        self._closed = True
        while self.open:
            self.open.popitem()[0].expire()

    def expiry(self) -> HerderError:
        if self._closed:
            self.refuse_if_draining()
        message = f"The request was not finished within {self._timeout:g} s (--request-timeout-secs)"
        return HerderError(message, status=504, code="request_timeout")

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        await self.admission.close()

    def _sweep_at(self, when: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._next_sweep = when
        wait = max(when - time.monotonic(), LEAST_SWEEP_SECS)
        self._timer = asyncio.get_running_loop().call_later(wait, self._sweep)

    def _sweep(self) -> None:
        now, self._next_sweep = time.monotonic(), math.inf
        for passage in [passage for passage, deadline in self.open.items() if deadline <= now]:
            del self.open[passage]
            passage.expire()
        if (earliest := min(self.open.values(), default=math.inf)) < math.inf:
            self._sweep_at(earliest)


class Passage:
    """One request's time inside the gate. Its deadline cancels its task, as `asyncio.timeout` would."""

    __slots__ = (
        "_before",
        "_call",
        "_cancels",
        "_expired",
        "_gate",
        "_lane",
        "_model",
        "_prompt",
        "_reserved",
        "_task",
    )

    def __init__(self, gate: Gate, call: Call, model: str, prompt: Request | int) -> None:
        task = asyncio.current_task()
        assert task
        self._task, self._cancels, self._expired = task, task.cancelling(), False
        self._gate, self._call, self._model, self._prompt = gate, call, model, prompt
        self._lane: Lane | None = None
        self._reserved: list[Tokens] | None = None

    def expire(self) -> None:
        self._expired = True
        self._task.cancel()

    async def __aenter__(self) -> None:
        gate, call = self._gate, self._call
        gate.open[self] = call.deadline
        self._before, call.usage = call.usage, Usage()
        try:
            if gate.quotas:
                tokens = estimate_tokens(self._prompt)
                self._reserved = await gate.quotas.reserve(call.account, self._model, tokens)
            self._lane = await gate.admission.enter(call)
        except BaseException as error:
            await self.__aexit__(type(error), error, None)
            raise

    async def __aexit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        gate, call, usage = self._gate, self._call, self._call.usage
        gate.open.pop(self, None)
        if self._lane:
            gate.admission.leave(self._lane, call.account)
            if not usage.prompt_tokens and (
                usage.completion_tokens or (call.worker_id and not isinstance(error, HerderError))
            ):
                # The client left early, or a relayed reply did not say.
                usage.prompt_tokens = estimate_tokens(self._prompt)
            gate.usage.record(call, self._model, usage)
        if self._reserved and gate.quotas:
            gate.quotas.settle(
                self._reserved, usage.prompt_tokens + usage.completion_tokens if self._lane else None
            )
        if self._before != UNUSED:
            usage.add(self._before)
        if (
            self._expired
            and self._task.uncancel() <= self._cancels
            and isinstance(error, asyncio.CancelledError)
        ):
            raise gate.expiry() from None
