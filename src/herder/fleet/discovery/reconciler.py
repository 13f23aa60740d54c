"""Makes the fleet match the findings. It compares whole states, so no missed event can leave a trace."""

import asyncio
import logging
import time
from collections import defaultdict
from operator import attrgetter

from msgspec.structs import replace

from herder.core.errors import HerderError
from herder.core.metrics import Metrics
from herder.fleet.discovery.findings import Findings, Found, Place, place_of
from herder.fleet.member import Member
from herder.fleet.registry import Fleet
from herder.fleet.spec import ModelSpec, WorkerSpec

log = logging.getLogger(__name__)

PAUSE_SECS = 0.1
"""After each pass, so that a rollout's burst of changes costs few."""
SOURCE_FIELDS = ("model_id", "bootstrap_port", "kv_connector", "kv_role", "kv_engine_id")
"""The rest of a spec stays as the operator patched it."""


class Reconciler:
    def __init__(self, fleet: Fleet, findings: Findings, metrics: Metrics) -> None:
        self._fleet = fleet
        self._findings = findings
        self._source = source = findings.source
        self._discovered = 0
        self._warned: set[str] = set()
        self._added = metrics.counter(
            "smg_discovery_registrations_total", "Workers that discovery added.", "source", "result"
        )
        self._removed = metrics.counter(
            "smg_discovery_deregistrations_total", "Workers that discovery removed.", "source", "reason"
        )
        self._duration = metrics.histogram(
            "smg_discovery_sync_duration_seconds", "Passes that changed the fleet.", "source"
        )
        metrics.gauge(
            "smg_discovery_workers_discovered",
            "Workers that the source lists.",
            "source",
            read=lambda: [((source,), self._discovered)],
            summed=False,
        )

    async def run(self) -> None:
        """New findings count as a change of the fleet, so one wait serves for both."""
        while True:
            started, version = time.monotonic(), self._fleet.version
            self._reconcile()
            if self._fleet.version != version:
                self._duration.observe((self._source,), time.monotonic() - started)
            await self._wait_for_change(self._fleet.version)

    async def _wait_for_change(self, version: int) -> None:
        await asyncio.sleep(PAUSE_SECS)
        await self._fleet.wait_until(lambda: self._fleet.version != version)

    def _reconcile(self) -> None:
        own: dict[str, list[Member]] = defaultdict(list)
        taken: set[Place] = set()
        for member in self._fleet.members.values():
            if member.leaving:
                continue
            if member.origin:
                own[member.origin].append(member)
            else:
                taken.add(place_of(member.worker.address))

        listed = {found.place: found for found in sorted(self._findings.all(), key=attrgetter("created"))}
        wanted = {found.origin: found for place, found in listed.items() if place not in taken}
        self._discovered = len(listed)
        warnings = {warning for found in wanted.values() for warning in found.warnings}

        for origin in own.keys() - wanted.keys():
            for member in own[origin]:
                log.info("Worker %s is no longer discovered; draining it", member.worker.name)
                self._fleet.remove(member)
                self._removed.add((self._source, "reconciled"))
        for origin, found in wanted.items():
            for member in own[origin]:
                self._update(member, found.spec)
            try:
                self._add_missing(found, own[origin])
            except HerderError as error:
                self._added.add((self._source, "failed"))
                warnings.add(f"Discovery cannot add a worker: {error.message}")

        for warning in sorted(warnings - self._warned):
            log.warning("%s", warning)
        self._warned = warnings

    def _add_missing(self, found: Found, members: list[Member]) -> None:
        urls = [found.spec.url]
        if any(member.worker.address.rank is not None for member in members):
            ranks = max(member.worker.info.ranks for member in members)
            urls = [f"{found.spec.url}@{rank}" for rank in range(ranks)]
        present = {member.worker.url for member in members}
        for url in urls:
            if url not in present:
                member = self._fleet.add(replace(found.spec, url=url))
                member.origin = found.origin
                self._added.add((self._source, "success"))
                log.info("Discovered %s worker %s", found.spec.worker_type, member.worker.name)

    def _update(self, member: Member, wanted: WorkerSpec) -> None:
        worker = member.worker
        aliases = [name for name in worker.info.models[:1] if name != wanted.model_id]
        models = [ModelSpec(id=wanted.model_id, aliases=aliases)] if wanted.model_id and aliases else []
        spec = replace(worker.spec, models=models, **{name: getattr(wanted, name) for name in SOURCE_FIELDS})
        if spec != worker.spec:
            self._fleet.replace(member, spec)
