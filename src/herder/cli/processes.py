"""`herder launch --processes`: gateway processes on one port, and their supervisor."""

import asyncio
import logging
import os
from dataclasses import asdict

import msgspec

from herder.cli.child import command_of, greeting, until_reported
from herder.cli.process import usable_cores
from herder.cli.supervisor import STOP_SECS, Crew, Program, Supervisor
from herder.core.errors import SetupError
from herder.core.racing import first_to_end
from herder.settings.gateway import GatewaySettings

log = logging.getLogger("herder.cli.launch")

MAX_PROCESSES = 256
START_SECS = 600


def process_count(settings: GatewaySettings) -> int:
    text = settings.processes.lower()
    if text == "auto":
        count = min(usable_cores(), MAX_PROCESSES)
    elif not (
        text.isascii() and text.isdigit() and len(text) < 4 and 1 <= (count := int(text)) <= MAX_PROCESSES
    ):
        raise SetupError(f"--processes takes auto or a number from 1 to {MAX_PROCESSES}, not {text!r}")
    if count > 1 and settings.history_backend == "memory":
        raise SetupError("Several processes cannot share --history-backend memory; use sqlite")
    return count


async def supervise(settings: GatewaySettings, count: int, stopping: asyncio.Event) -> None:
    from herder.peers.door import new_door
    from herder.peers.peers import Kinship
    from herder.server.listener import bound, url_of
    from herder.server.overseer import overseeing

    with bound(settings) as ports, new_door() as door:
        assert ports.metrics
        descriptors = [port.fileno() for port in (ports.main, ports.health) if port]
        kinship = msgspec.to_builtins(Kinship(door))
        program = Program(
            command=command_of("herder.cli.gateway_process"),
            environ=os.environ,
            greeting=greeting(settings=asdict(settings), kinship=kinship, ports=descriptors),
            until_ready=until_reported,
            descriptors=[*descriptors, door.outer],
            stop_secs=settings.shutdown_grace_period_secs + STOP_SECS,
        )
        supervisors = [Supervisor(f"gateway process {n}", program, START_SECS) for n in range(1, count + 1)]
        urls = url_of(ports.main, secure=bool(settings.tls_cert_path)), url_of(ports.metrics)

        async def announce() -> None:
            for supervisor in supervisors:
                await supervisor.started.wait()
            log.info("listening on %s, metrics on %s/metrics with %d processes", *urls, count)
            await stopping.wait()

        async with overseeing(door, ports.metrics, settings), Crew() as crew:
            crew.start(supervisors)
            await first_to_end(stopping.wait(), announce(), crew.until_failed())
