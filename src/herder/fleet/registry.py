"""The registered workers."""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable, Coroutine
from functools import partial

import msgspec

from herder.core.cache_events import CacheBatch
from herder.core.errors import HerderError, InvalidRequest, NotFound, SetupError
from herder.core.metrics import Metrics
from herder.core.reloader import Reloader
from herder.engines.connector import Connector
from herder.engines.urls import parse_worker_url
from herder.fleet.listed import listed_workers
from herder.fleet.member import Member
from herder.fleet.metrics import FleetCounters, Removed, add_fleet_gauges
from herder.fleet.monitor import Monitor
from herder.fleet.observer import FleetObserver
from herder.fleet.spec import WorkerSpec
from herder.fleet.worker import Worker
from herder.settings.gateway import GatewaySettings

log = logging.getLogger(__name__)

MAX_WORKERS = 20_000
DRAIN_POLL_SECS = 0.05


class Fleet:
    """It is its monitors' observer, and passes what they see on to `observers`."""

    def __init__(self, settings: GatewaySettings, metrics: Metrics, secret: uuid.UUID | None = None) -> None:
        """Fleets with the same `secret` give a URL the same id."""
        self._settings = settings
        self._secret = secret or uuid.uuid4()
        self._connector = Connector(settings, metrics)
        self._counters = FleetCounters(metrics)
        self._monitors: dict[Member, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._by_url: dict[str, Member] = {}
        self._next_change = asyncio.Event()
        self.members: dict[str, Member] = {}
        self.observers: list[FleetObserver] = []
        self.on_add: list[Callable[[Member], None]] = []
        self.on_remove: list[Callable[[Member], None]] = []
        self.version = 0
        """Grows whenever who serves what, or who is available, may have changed."""
        self._metrics = metrics
        self._removed = Removed()
        add_fleet_gauges(metrics, self._by_url.values(), self._removed)

    def follow_certificates(self, reloader: Reloader) -> None:
        self._connector.follow_certificates(reloader)

    async def start(self) -> None:
        await self._connector.tensors.start()
        try:
            for spec in listed_workers(self._settings):
                self.add(spec)
        except HerderError as error:
            raise SetupError(error.message) from None

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._connector.close()

    def get(self, worker_id: str) -> Member:
        if member := self.members.get(worker_id):
            return member
        raise NotFound(f"Worker {worker_id} not found", code="worker_not_found")

    def at(self, url: str) -> Member | None:
        return self._by_url.get(url)

    def add(self, spec: WorkerSpec, whole: Member | None = None) -> Member:
        """`whole` is the worker that this is a rank of."""
        spec = _normalized(spec)
        if twin := self._by_url.get(spec.url):
            message = f"Worker {spec.url} already exists, with the id {twin.worker.id}"
            raise HerderError(message, status=409, code="worker_already_exists")
        if spec.connection_mode == "zmq" and self._settings.processes != "1":
            raise InvalidRequest("An ipc:// worker talks to one process only; use --processes 1, or gRPC")
        if len(self.members) >= MAX_WORKERS:
            raise InvalidRequest(f"A gateway takes at most {MAX_WORKERS} workers")
        member = Member(Worker(spec), self._settings, self._counters, self.changed)
        member.worker.id = str(uuid.uuid5(self._secret, spec.url))
        if whole:
            member.split, member.origin = True, whole.origin
            member.set_draining(whole.draining)
        member.worker.name = spec.url if self._settings.log_worker_addresses else member.worker.id
        if leaving := self.members.pop(member.worker.id, None):
            leaving.worker.id = str(uuid.uuid4())
            self.members[leaving.worker.id] = leaving
        self.members[member.worker.id] = self._by_url[spec.url] = member
        self._removed.discard(spec.url)
        monitor = Monitor(member, self._settings, self._connector, self._counters, self)
        watching = monitor.run(partial(self.remove, member), partial(self._split_into_ranks, member))
        self._monitors[member] = task = self._spawn(watching)
        release = self._connector.hold(member.worker.address)
        task.add_done_callback(lambda _: release())
        self.changed()
        for callback in self.on_add:
            callback(member)
        return member

    def replace(self, member: Member, spec: WorkerSpec) -> None:
        spec = _normalized(spec)
        if spec.url != member.worker.url:
            raise InvalidRequest("A worker's url cannot change: add the new one and delete this one")
        if spec.provider_under(self._settings) != member.worker.spec.provider_under(self._settings):
            raise InvalidRequest("A worker's provider cannot change: delete it and add it again")
        if member.engine:
            spec = msgspec.structs.replace(spec, connection_mode=member.engine.connection_mode)
        member.worker.spec = spec
        if member.engine:
            spec.configure(member.engine, self._settings)
        member.check_now.set()
        self.changed()

    def remove(self, member: Member) -> None:
        """It gets no new requests, and goes when its last has ended. Its URL is free at once."""
        if not member.leaving:
            member.leaving = True
            member.set_draining(True)
            del self._by_url[member.worker.url]
            self._removed.add(member.worker.url)
            self._spawn(self._drain_and_forget(member))
            for callback in self.on_remove:
                callback(member)

    def changed(self) -> None:
        self.version += 1
        self._next_change.set()

    async def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._next_change.clear()
            await self._next_change.wait()

    def worker_joined(self, worker: Worker) -> None:
        for observer in self.observers:
            observer.worker_joined(worker)
        self.changed()

    def worker_left(self, worker: Worker) -> None:
        for observer in self.observers:
            observer.worker_left(worker)
        self.changed()

    def cache_lost(self, worker: Worker) -> None:
        for observer in self.observers:
            observer.cache_lost(worker)

    def cache_changed(self, worker: Worker, batch: CacheBatch) -> None:
        for observer in self.observers:
            observer.cache_changed(worker, batch)

    def _split_into_ranks(self, member: Member) -> None:
        worker = member.worker
        urls = [] if member.leaving else [f"{worker.url}@{rank}" for rank in range(worker.info.ranks)]
        for url in urls:
            if url not in self._by_url and len(self.members) < MAX_WORKERS:
                self.add(msgspec.structs.replace(worker.spec, url=url), member)
        self.remove(member)

    async def _drain_and_forget(self, member: Member) -> None:
        worker = member.worker
        await asyncio.sleep(worker.spec.health.drain_settle_secs or 0)
        deadline = time.monotonic() + self._settings.request_timeout_secs
        while worker.load and time.monotonic() < deadline:  # noqa: ASYNC110 - keeps signalling off the hot path
            await asyncio.sleep(DRAIN_POLL_SECS)
        del self.members[worker.id]
        self._monitors.pop(member).cancel()
        if worker.url not in self._by_url:
            self._metrics.forget("worker", worker.url)
        self.changed()

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("A worker is no longer watched; delete it and add it again", exc_info=error)


def _normalized(spec: WorkerSpec) -> WorkerSpec:
    url = parse_worker_url(spec.url)
    return msgspec.structs.replace(
        spec, url=str(url), connection_mode=url.connection_mode or spec.connection_mode
    )
