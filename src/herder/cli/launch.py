"""`herder launch`: the gateway alone."""

import asyncio
import logging
from dataclasses import replace
from functools import partial

from herder.cli.logs import logging_to
from herder.cli.process import run_until_signal, settle_garbage_collector
from herder.cli.processes import process_count, supervise
from herder.settings.gateway import GatewaySettings
from herder.settings.parse import parse_settings
from herder.settings.pipes import refuse_pipes
from herder.settings.smg import SMG_FLAGS, SMG_SPELLINGS

log = logging.getLogger(__name__)

DESCRIPTION = """\
Runs the gateway in front of engines that you start yourself. Every flag of `smg launch` is known: one
that is not listed here is accepted, ignored with a warning, or refused with the reason.

  herder launch --worker-urls http://gpu1:8000 grpc://gpu2:50051"""


def main(argv: list[str]) -> int:
    warnings: list[str] = []
    settings = parse_settings(
        GatewaySettings,
        argv,
        prog="herder launch",
        description=DESCRIPTION,
        foreign=SMG_FLAGS,
        spellings=SMG_SPELLINGS,
        warn=warnings.append,
    )
    count = process_count(settings)
    with logging_to(settings, warnings=warnings):
        if count > 1:
            refuse_pipes(settings)
            return run_until_signal(partial(supervise, settings, count))
        return run_until_signal(partial(_serve, replace(settings, processes="1")))


async def _serve(settings: GatewaySettings, stopping: asyncio.Event) -> None:
    from herder.server.gateway import Gateway

    async with Gateway(settings) as gateway:
        settle_garbage_collector()
        log.info("listening on %s, metrics on %s", gateway.url, gateway.metrics_url)
        await stopping.wait()
