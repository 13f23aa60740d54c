"""A worker as the fleet keeps it: its engine, its breaker, and whether it may get requests."""

import asyncio
import logging
from collections.abc import Callable

from herder.core.capabilities import EngineInfo
from herder.engines.base import Engine
from herder.engines.redaction import Secrets
from herder.fleet.breaker import Breaker, BreakerState
from herder.fleet.metrics import FleetCounters
from herder.fleet.worker import Status, Worker
from herder.settings.gateway import HealthSettings

log = logging.getLogger(__name__)

UNNAMED_MODEL = "unknown"
ANY_MODEL = "*"


class Member:
    def __init__(
        self, worker: Worker, settings: HealthSettings, counters: FleetCounters, changed: Callable[[], None]
    ) -> None:
        self.worker = worker
        self.engine: Engine | None = None
        """Set once the worker has answered."""
        self.breaker = Breaker(settings, self._breaker_moved)
        self.health = Status.PENDING
        self.doubted = False
        """Its last check or connection failed. It gets requests only while no other worker can."""
        self.problem: str | None = None
        self.draining = False
        self.leaving = False
        self.origin: str | None = None
        """Set if discovery added it. Discovery touches no other."""
        self.split = False
        """Whether it is a rank of a worker that was registered whole."""
        self.check_now = asyncio.Event()
        self._former_adapters: set[str] = set()
        self._counters = counters
        self._changed = changed

    @property
    def available(self) -> bool:
        return self.worker.status is Status.READY and self.breaker.state is not BreakerState.OPEN

    @property
    def connection_mode(self) -> str:
        return self.worker.spec.connection_mode or "unknown"

    @property
    def names(self) -> dict[str, str]:
        """The models that clients may ask it for, the base model first, each with the worker's own name."""
        given, own = self._given_names, self.worker.info.models
        if (can := self.worker.info.capabilities).hosted:
            return {name: name for name in given or ((ANY_MODEL,) if can.any_model else own)}
        if not given and not own:
            return {UNNAMED_MODEL: UNNAMED_MODEL} if self.engine else {}
        if not (given and own):
            return {name: name for name in given or own}
        # The base model must never answer for an adapter that is not loaded.
        renames = given[0] not in own and given[0] not in self._former_adapters
        listed = {name: name for name in (*given, *own[1:]) if name in own}
        return {given[0]: own[0], **listed} if renames else listed

    @property
    def _given_names(self) -> list[str]:
        spec = self.worker.spec
        return [name for name in (spec.model_id, *(model.id for model in spec.models)) if name]

    @property
    def model(self) -> str:
        return next(iter(self.names), UNNAMED_MODEL)

    @property
    def secrets(self) -> Secrets:
        return Secrets(self.worker.address, self.engine.api_key if self.engine else None)

    def learn(self, info: EngineInfo) -> None:
        self._former_adapters |= set(self.worker.info.models[1:]).intersection(self._given_names)
        self.worker.info = info

    def succeeded(self) -> None:
        self._counters.outcomes.add((self.worker.url, "success"))
        self.breaker.succeeded()

    def failed(self) -> None:
        self._counters.outcomes.add((self.worker.url, "failure"))
        self.breaker.failed()

    def doubt(self, doubted: bool) -> None:
        if doubted != self.doubted:
            self.doubted = doubted
            self._changed()

    def set_health(self, health: Status) -> None:
        if health is not self.health:
            level = logging.INFO if health is Status.READY else logging.WARNING
            cause = f": {self.problem}" if self.problem else ""
            log.log(level, "Worker %s is %s%s", self.worker.name, health.replace("_", " "), cause)
            self.health = health
            self._show_status()

    def set_draining(self, draining: bool) -> None:
        self.draining = draining
        self._show_status()

    def _show_status(self) -> None:
        self.worker.status = Status.DRAINING if self.draining else self.health
        self._changed()

    def _breaker_moved(self, before: BreakerState, after: BreakerState) -> None:
        self._counters.transitions.add((self.worker.url, before.name.lower(), after.name.lower()))
        if after is BreakerState.OPEN:
            log.warning("Worker %s keeps failing requests; its breaker is open", self.worker.name)
            self.check_now.set()
        self._changed()
