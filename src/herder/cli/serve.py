"""`herder serve`: the gateway, and supervised workers behind it."""

import asyncio
from typing import TYPE_CHECKING

from herder.cli.logs import logging_to
from herder.cli.process import run_until_signal, settle_garbage_collector
from herder.cli.serve_flags import read_serve_settings
from herder.core.racing import first_to_end
from herder.settings.commands import ServeSettings

if TYPE_CHECKING:
    from herder.cli.deployment import Deployment


def main(argv: list[str]) -> int:
    warnings: list[str] = []
    settings = read_serve_settings(argv, warnings.append)
    with logging_to(settings, warnings=warnings):
        return run_until_signal(lambda stopping: _serve(settings, stopping))


async def _serve(settings: ServeSettings, stopping: asyncio.Event) -> None:
    from herder.cli.deployment import deployed

    async with deployed(settings) as deployment:
        await first_to_end(
            stopping.wait(), deployment.workers.until_failed(), _announce(settings, deployment)
        )
        await first_to_end(stopping.wait(), deployment.workers.until_failed())


async def _announce(settings: ServeSettings, deployment: "Deployment") -> None:
    from herder.cli.welcome import welcome, working_example

    await deployment.until_ready()
    model = settings.served_model_name or settings.model_path
    key = await asyncio.to_thread(lambda: settings.client_key)
    example = await working_example(deployment.url, model, key)
    settle_garbage_collector()
    print(welcome(deployment.url, model, example, needs_key=key is not None), flush=True)
