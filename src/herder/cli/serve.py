"""`herder serve`: the gateway, and supervised workers of the built-in engine behind it."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator, Awaitable
from dataclasses import fields
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from herder.cli.extras import require_extra
from herder.cli.logs import logging_to
from herder.cli.process import run_until_signal, settle_garbage_collector
from herder.cli.replicas import address, replica_environ, reserved_ports
from herder.cli.supervisor import Supervisor
from herder.core.errors import SetupError
from herder.settings.commands import ServeSettings, WorkerCommandSettings
from herder.settings.gateway import GatewaySettings, LogSettings
from herder.settings.parse import parse_settings
from herder.settings.smg import SMG_FLAGS, SMG_SERVE_FLAGS, serve_spellings
from herder.settings.worker import EngineSettings

if TYPE_CHECKING:
    from herder.server.gateway import Gateway

log = logging.getLogger(__name__)

DESCRIPTION = """\
Serves a model: starts the gateway and the built-in engine, and restarts a worker that dies.

  herder serve HuggingFaceTB/SmolLM2-135M-Instruct"""

_PROGRESS_SECS = 15
_FLEET_LOG = logging.getLogger("herder.fleet")


def main(argv: list[str]) -> int:
    warnings: list[str] = []
    settings = parse_settings(
        ServeSettings,
        argv,
        prog="herder serve",
        description=DESCRIPTION,
        positional=("model",),
        foreign=SMG_FLAGS + SMG_SERVE_FLAGS,
        spellings=serve_spellings(),
        warn=warnings.append,
    )
    if settings.backend is not None:
        raise SetupError(
            f"--backend {settings.backend} is not supported: herder serve starts only the built-in engine; "
            "start that engine yourself, and name it in `herder launch --worker-urls`"
        )
    require_extra("worker")
    with logging_to(settings, warnings=warnings):
        return run_until_signal(lambda stopping: _serve(settings, stopping))


async def _serve(settings: ServeSettings, stopping: asyncio.Event) -> None:
    from herder.server.gateway import Gateway

    if settings.log_level == "info":
        # Until the model is loaded, a worker that does not answer is no news.
        _FLEET_LOG.setLevel(logging.WARNING)
    async with contextlib.AsyncExitStack() as stack:
        # Entered before the gateway, so that the workers end only once it has drained.
        tasks = await stack.enter_async_context(_cancelled_on_exit())
        host, count = settings.worker_host, settings.data_parallel_size
        with reserved_ports(host, settings.worker_base_port, count) as ports:
            # The gateway starts before the workers, so that a port in use fails before any download.
            gateway = await stack.enter_async_context(Gateway(gateway_settings(settings, ports)))
        log.info("listening on %s, metrics on %s", gateway.url, gateway.metrics_url)
        workers = [_supervisor(settings, index, port) for index, port in enumerate(ports)]
        tasks += [asyncio.create_task(_run_after_first(worker, workers[0])) for worker in workers]
        tasks += [asyncio.create_task(_announce(settings, gateway, workers))]
        tasks += [asyncio.create_task(stopping.wait())]
        pending = set(tasks)
        while not stopping.is_set():
            finished, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in finished:
                task.result()


def gateway_settings(settings: ServeSettings, ports: list[int]) -> GatewaySettings:
    urls = [f"grpc://{address(settings.worker_host, port)}" for port in ports]
    # The workers hand over their tokenizer, so the gateway need not download the model as well.
    model_path = settings.model_path if settings.disable_tokenizer_autoload else None
    own: dict[str, Any] = {"worker_urls": (*urls, *settings.worker_urls), "model_path": model_path}
    return GatewaySettings(**_values(settings, GatewaySettings) | own)


def worker_settings(settings: ServeSettings, port: int) -> WorkerCommandSettings:
    shared = _values(settings, EngineSettings) | _values(settings, LogSettings)
    return WorkerCommandSettings(
        model_path=settings.model_path, host=settings.worker_host, port=port, **shared
    )


def _values(settings: ServeSettings, part: type[Any]) -> dict[str, Any]:
    return {field.name: getattr(settings, field.name) for field in fields(part)}


def _supervisor(settings: ServeSettings, index: int, port: int) -> Supervisor:
    return Supervisor(
        worker_settings(settings, port),
        environ=replica_environ(os.environ, index, settings.data_parallel_size, settings.device),
        startup_timeout=settings.worker_startup_timeout_secs,
    )


async def _run_after_first(worker: Supervisor, first: Supervisor) -> None:
    """One worker downloads the model, and a model that cannot load fails once."""
    if worker is not first:
        await first.started.wait()
    await worker.run()


async def _announce(settings: ServeSettings, gateway: "Gateway", workers: list[Supervisor]) -> None:
    from herder.cli.welcome import welcome, working_example

    log.info("loading %s", settings.model_path)
    began = time.monotonic()
    for index, worker in enumerate(workers):
        while not await _within(_PROGRESS_SECS, worker.started.wait()):
            waited = time.monotonic() - began
            log.info("still loading after %d s; %d of %d workers are ready", waited, index, len(workers))
    _FLEET_LOG.setLevel(logging.NOTSET)
    while not await _within(_PROGRESS_SECS, gateway.wait_ready()):
        log.warning("the model is loaded, but the gateway is not ready; see %s/readiness", gateway.url)
    listening = urlsplit(gateway.url)
    url = f"{listening.scheme}://{address(listening.hostname or '', listening.port or 80)}"
    model = settings.served_model_name or settings.model_path
    key = settings.api_key or next(
        (entry.partition(":")[2].strip() for entry in settings.tenant_api_key), None
    )
    example = await working_example(url, model, key)
    settle_garbage_collector()
    print(welcome(url, model, example, needs_key=key is not None), flush=True)


async def _within(seconds: float, awaited: Awaitable[object]) -> bool:
    try:
        await asyncio.wait_for(awaited, seconds)
    except TimeoutError:
        return False
    return True


@contextlib.asynccontextmanager
async def _cancelled_on_exit() -> AsyncIterator[list[asyncio.Task[object]]]:
    tasks: list[asyncio.Task[object]] = []
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
