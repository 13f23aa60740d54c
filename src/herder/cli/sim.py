"""`herder sim`: simulated workers, with no model."""

import asyncio
import os
from contextlib import AsyncExitStack

from herder.cli.process import run_until_signal, settle_garbage_collector
from herder.settings.parse import parse_settings
from herder.settings.sim import SimSettings

DESCRIPTION = """\
Runs simulated workers in one process. They speak the engines' real protocols, and have a finite prefix
cache, a prefill queue and decoding that slows with the batch.

  herder sim --workers 2 --base-port 50051
  herder launch --worker-urls grpc://127.0.0.1:50051 grpc://127.0.0.1:50052"""


def main(argv: list[str]) -> int:
    settings = parse_settings(SimSettings, argv, prog="herder sim", description=DESCRIPTION)
    # gRPC's C core would log a port in use too, in a line of its own.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    return run_until_signal(lambda stopping: _serve(settings, stopping))


async def _serve(settings: SimSettings, stopping: asyncio.Event) -> None:
    from herder.sim.cluster import build_workers
    from herder.sim.control import control_server

    async with AsyncExitStack() as stack:
        workers = [await stack.enter_async_context(worker) for worker in build_workers(settings)]
        if settings.control_port is not None:
            control = control_server(workers, settings.host, settings.control_port)
            print("Control at", await stack.enter_async_context(control))
        settle_garbage_collector()
        print("Workers ready at", *(worker.url for worker in workers), flush=True)
        await stopping.wait()
