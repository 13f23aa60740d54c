"""Runs the built-in engine as a gRPC worker."""

import asyncio
import logging
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import uvloop

from herder.core.errors import SetupError
from herder.settings.worker import WorkerSettings
from herder.worker.checkpoint import Checkpoint
from herder.worker.experts.front import serve_ranks
from herder.worker.rpc.listener import Listener

if TYPE_CHECKING:
    from herder.worker.served import ServedModel

logger = logging.getLogger(__name__)


def run(model: str, settings: WorkerSettings, ready: Callable[[str], None]) -> None:
    """Serves until SIGTERM or SIGINT. `ready` is given the worker's URL once it takes requests."""
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        listener = runner.run(Listener.bind(settings.host, settings.port))
        try:
            # Loading happens between runs of the loop, where Ctrl-C can interrupt it.
            checkpoint = Checkpoint.find(model, settings.revision)
            if settings.expert_parallel_size > 1:
                runner.run(serve_ranks(listener, checkpoint, settings, ready))
            else:
                runner.run(_serve(listener, _load(checkpoint, settings), settings, ready))
        finally:
            runner.run(listener.close())


def _load(checkpoint: Checkpoint, settings: WorkerSettings) -> "ServedModel":
    started = time.monotonic()
    logger.info("Loading %s", checkpoint.name)
    # Importing PyTorch takes seconds, which a busy port or a mistyped name should not cost.
    from herder.worker.loading import load

    served = load(checkpoint, settings)
    logger.info("Loaded %s in %.1f s", checkpoint.name, time.monotonic() - started)
    return served


async def _serve(
    listener: Listener, served: "ServedModel", settings: WorkerSettings, ready: Callable[[str], None]
) -> None:
    from herder.worker.rpc.services import serving

    engine = served.engine
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, engine.close)
    async with serving(listener, served, settings.shutdown_timeout):
        ready(listener.url)
        await engine.closed.wait()
    if engine.crashed:
        # Ending lets a supervisor restart it.
        raise SetupError(engine.refusal)
