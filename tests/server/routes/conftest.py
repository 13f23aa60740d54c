import asyncio
import contextlib

import pytest

from herder import Gateway, GatewaySettings


@pytest.fixture
def stoppable(rig):
    """Gives a client, and a function that begins its gateway's shutdown and returns the task."""

    async def start(worker, grace):
        running = await rig.stack.enter_async_context(contextlib.AsyncExitStack())
        settings = GatewaySettings(
            port=0, prometheus_port=0, worker_urls=(worker.url,), shutdown_grace_period_secs=grace
        )
        gateway = await running.enter_async_context(Gateway(settings))
        await asyncio.wait_for(gateway.wait_ready(), 30)
        return await rig.client(gateway.url), lambda: asyncio.create_task(running.aclose())

    return start
