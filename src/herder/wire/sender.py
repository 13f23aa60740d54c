"""The gateway's end of the tensor transport."""

import asyncio
import ipaddress
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from herder.core.errors import SetupError
from herder.core.metrics import Metrics
from herder.settings.transport import SenderSettings
from herder.wire.arena import Arena
from herder.wire.nixl import NixlError
from herder.wire.paths import Choice, Recipient, choose_path
from herder.wire.segments import Segments
from herder.wire.shipment import SHM_WRITE_FAILED, Outgoing, Shipment
from herder.wire.shm import SHM_FOLDER, namespace_id

log = logging.getLogger(__name__)

STAGING_THREADS = 4
FORGET_EVERY_SECS = 0.5


class TensorSender:
    def __init__(self, settings: SenderSettings, metrics: Metrics, folder: Path = SHM_FOLDER) -> None:
        self._settings = settings
        self._namespace = namespace_id(folder)
        self._segments = Segments(
            folder, settings.multimodal_shm_cache_bytes, settings.multimodal_shm_cache_secs
        )
        self._stagers = ThreadPoolExecutor(STAGING_THREADS, "herder-stage")
        self._cleaner = ThreadPoolExecutor(1, "herder-unstage")
        self._unreleased: set[Shipment] = set()
        self._forgetting: asyncio.TimerHandle | None = None
        self._opening: asyncio.Task[None] | None = None
        self._arena: Arena | None = None
        self._tensors = metrics.counter("smg_mm_tensors_total", "Tensors sent to workers.", "runtime", "path")
        self._bytes = metrics.counter(
            "smg_mm_tensor_bytes_total", "Bytes of those tensors.", "runtime", "path"
        )
        self._write_failures = metrics.counter(
            "smg_mm_shm_write_failures_total", "Tensors that shared memory did not take.", "runtime"
        )
        self._fallbacks = metrics.counter(
            "herder_mm_tensor_fallbacks_total", "Tensors that went inline instead.", "runtime", "reason"
        )
        metrics.gauge(
            "herder_rdma_slots_leased",
            "Tensors that await a pull; absent until the first is offered.",
            read=lambda: [((), len(self._arena.slots))] if self._arena else [],
        )

    async def start(self) -> None:
        if host := self._settings.rdma_listen_ip:
            _check_listen_ip(host)
        elif self._settings.wants_rdma:
            log.warning("RDMA needs --rdma-listen-ip; until it is set, tensors go inline")
        await asyncio.wrap_future(self._cleaner.submit(self._segments.sweep))

    async def close(self) -> None:
        await asyncio.to_thread(self._stagers.shutdown, cancel_futures=True)
        for shipment in tuple(self._unreleased):
            self.release(shipment)
        if self._forgetting:
            self._forgetting.cancel()
        await asyncio.to_thread(self._cleaner.shutdown)
        await asyncio.to_thread(self._segments.forget, 0)
        if self._opening:
            await self._opening
        if self._arena:
            await self._arena.close()

    async def ship(
        self, tensors: Sequence[Outgoing], to: Recipient, inline_for: str | None = None
    ) -> Shipment:
        """The caller must `release` the result. `inline_for` is a reason to use no other path."""
        choices = [
            choose_path(self._settings, self._namespace, to, each.size, each.encoder_input)
            for each in tensors
        ]
        if inline_for:
            choices = [each if each.path == "inline" else Choice("inline", inline_for) for each in choices]
        if pulled := any(each.path == "remote" for each in choices):
            self._opening = self._opening or asyncio.create_task(self._open_arena())
            await asyncio.shield(self._opening)
        shipment = Shipment(self._segments, self._arena if pulled else None)
        self._unreleased.add(shipment)
        work = self._stagers.submit(shipment.stage, tensors, choices)
        staging = asyncio.wrap_future(work)
        try:
            await asyncio.shield(staging)
        except BaseException:
            # A thread that has begun cannot be stopped, so what it stages is released when it ends.
            work.cancel()
            staging.add_done_callback(lambda _: self._abandon(staging, shipment))
            raise
        if pulled and self._arena:
            self._arena.collect()
        self._count(to.runtime, tensors, shipment.choices)
        return shipment

    def is_unread(self, shipment: Shipment) -> bool:
        """Whether the worker has neither answered nor used each of its references."""
        if self._arena:
            self._arena.collect()
        return shipment in self._unreleased and shipment.unread()

    def release(self, shipment: Shipment) -> None:
        """Once the worker has answered, or never will. A second call does nothing."""
        if shipment not in self._unreleased:
            return
        self._unreleased.remove(shipment)
        if self._arena:
            self._arena.collect()
        shipment.free_slots()
        self._cleaner.submit(shipment.remove_files)
        if not self._forgetting:
            self._forget_later()

    def _abandon(self, staging: asyncio.Future[None], shipment: Shipment) -> None:
        if not staging.cancelled():
            staging.exception()
        self.release(shipment)

    def _forget_later(self) -> None:
        self._forgetting = None
        if self._segments.keeps_any:
            self._cleaner.submit(self._segments.forget)
            self._forgetting = asyncio.get_running_loop().call_later(FORGET_EVERY_SECS, self._forget_later)

    async def _open_arena(self) -> None:
        try:
            self._arena = await Arena.open(self._settings, self._settings.rdma_listen_ip or "")
        except (NixlError, OSError) as error:
            log.warning("RDMA could not start, so tensors go inline: %s", error)

    def _count(self, runtime: str, tensors: Sequence[Outgoing], choices: Sequence[Choice]) -> None:
        for tensor, (path, fallback) in zip(tensors, choices, strict=True):
            self._tensors.add((runtime, path))
            self._bytes.add((runtime, path), tensor.size)
            if fallback:
                self._fallbacks.add((runtime, fallback))
            if fallback == SHM_WRITE_FAILED:
                self._write_failures.add((runtime,))


def _check_listen_ip(host: str) -> None:
    try:
        usable = not ipaddress.ip_address(host).is_unspecified
    except ValueError:
        usable = False
    if not usable:
        raise SetupError(f"--rdma-listen-ip must be an IP address that workers can reach, not {host!r}")
