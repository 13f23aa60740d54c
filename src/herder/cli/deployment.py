"""A gateway with supervised workers behind it, on one machine."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from herder.cli.builtin_workers import builtin_programs, values_of
from herder.cli.engine_workers import engine_programs
from herder.cli.seats import address, reserved_seats, socket_folder, url_of
from herder.cli.supervisor import Crew, Supervisor
from herder.core.errors import SetupError
from herder.engines.launchers.base import Launcher, Seat
from herder.engines.launchers.registry import launcher_for
from herder.server.gateway import Gateway
from herder.settings.commands import ServeSettings
from herder.settings.gateway import GatewaySettings

log = logging.getLogger("herder.cli.serve")

_PROGRESS_SECS = 15
_FLEET_LOG = logging.getLogger("herder.fleet")


@dataclass(frozen=True)
class Deployment:
    gateway: Gateway
    workers: Crew

    @property
    def url(self) -> str:
        """Where a client on this machine reaches the gateway."""
        listening = urlsplit(self.gateway.url)
        return f"{listening.scheme}://{address(listening.hostname or '', listening.port or 80)}"

    async def until_ready(self) -> None:
        began, count = time.monotonic(), len(self.workers.members)
        for index, worker in enumerate(self.workers.members):
            while not await _soon(worker.started.wait()):
                waited = time.monotonic() - began
                log.info("still loading after %d s; %d of %d workers are ready", waited, index, count)
        _FLEET_LOG.setLevel(logging.NOTSET)
        while not await _soon(self.gateway.wait_ready()):
            if problem := self.gateway.formats.problem:  # It has been tried several times by now.
                raise SetupError(problem)
            log.warning("the model is loaded, but the gateway is not ready; see %s/readiness", self.url)


async def _soon(awaited: Awaitable[object]) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_PROGRESS_SECS):
            await awaited
        return True
    return False


@contextlib.asynccontextmanager
async def deployed(settings: ServeSettings) -> AsyncIterator[Deployment]:
    """Leaving the scope drains the gateway, and then ends every process."""
    launcher = launcher_for(settings) if settings.backend else None
    async with contextlib.AsyncExitStack() as stack:
        if settings.log_level == "info":
            # Until the model is loaded, a worker that does not answer is no news.
            _FLEET_LOG.setLevel(logging.WARNING)
            stack.callback(_FLEET_LOG.setLevel, logging.NOTSET)
        folder = stack.enter_context(socket_folder(settings.zmq_socket_dir)) if launcher else Path()
        crew = await stack.enter_async_context(Crew())
        with reserved_seats(settings, folder) as seats:
            gateway = Gateway(gateway_settings(settings, launcher, seats))
            if launcher:
                programs = await asyncio.to_thread(engine_programs, settings, launcher, seats, gateway.fleet)
            else:
                programs = builtin_programs(settings, seats)
            # The gateway starts before the workers, so that a port in use fails before any download.
            await stack.enter_async_context(gateway)
        log.info("listening on %s, metrics on %s", gateway.url, gateway.metrics_url)
        log.info("loading %s", settings.model_path)
        workers = [
            Supervisor(_name(seat, settings, launcher), program, settings.worker_startup_timeout_secs)
            for seat, program in zip(seats, programs, strict=True)
        ]
        crew.start(workers)
        yield Deployment(gateway, crew)


def gateway_settings(
    settings: ServeSettings, launcher: Launcher | None, seats: Sequence[Seat]
) -> GatewaySettings:
    values, mode = values_of(settings, GatewaySettings), settings.connection_mode
    for seat in seats:
        values["worker_urls" if seat.role == "regular" else seat.role] += (url_of(seat, mode),)
    if settings.topology != "single":
        values[f"{settings.topology}_disaggregation"] = True
    if launcher and mode == "zmq":
        values["zmq_engine_count"] = launcher.ranks
        if settings.served_model_name:  # Such an engine is called whatever `model_path` says.
            values["tokenizer_path"] = settings.tokenizer_path or settings.model_path
            values["model_path"] = settings.served_model_name
    elif not settings.disable_tokenizer_autoload:
        # The workers hand over their tokenizer, so the gateway need not download the model as well.
        values["model_path"] = None
    return GatewaySettings(**values)


def _name(seat: Seat, settings: ServeSettings, launcher: Launcher | None) -> str:
    kind = [*([launcher.title] if launcher else []), *([seat.role] if seat.role != "regular" else [])]
    place = seat.sockets.name if settings.connection_mode == "zmq" else f"on port {seat.port}"
    return " ".join(["the", *kind, "worker", place])
