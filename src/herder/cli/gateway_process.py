"""The process that `herder launch --processes` starts several of."""

import asyncio
import socket
import sys
from collections.abc import Callable
from typing import Any

import msgspec

from herder.cli.child import run_child
from herder.cli.logs import logging_to
from herder.cli.process import run_until_signal, settle_garbage_collector
from herder.peers.peers import Kinship
from herder.server.gateway import GatewayProcess
from herder.server.listener import Ports
from herder.settings.gateway import GatewaySettings


def _run(given: dict[str, Any], ready: Callable[[], None]) -> None:
    settings = GatewaySettings(**given["settings"])
    main, *health = (socket.socket(fileno=descriptor) for descriptor in given["ports"])

    async def serve(stopping: asyncio.Event) -> None:
        ports = Ports(main, health[0] if health else None, None)
        async with GatewayProcess(settings, msgspec.convert(given["kinship"], Kinship), ports, stopping):
            settle_garbage_collector()
            ready()
            await stopping.wait()

    with logging_to(settings):
        run_until_signal(serve)


if __name__ == "__main__":
    sys.exit(run_child(_run))
