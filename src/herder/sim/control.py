"""The control port of `herder sim`: statistics, and faults on demand."""

import inspect
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict
from types import MappingProxyType

from aiohttp import web
from msgspec import structs

from herder.core.errors import SetupError
from herder.sim.worker import SimWorker, url_of

ACTIONS: Mapping[str, Callable[[SimWorker], object]] = MappingProxyType(
    {
        "warm-up": lambda worker: worker.engine.warm_up(),
        "stop": SimWorker.stop,
        "start": SimWorker.start,
        "freeze": SimWorker.freeze,
        "thaw": SimWorker.thaw,
        "hold": lambda worker: worker.hold(after=1),
        "release": SimWorker.release,
        "sicken": lambda worker: setattr(worker, "healthy", False),
        "heal": lambda worker: setattr(worker, "healthy", True),
        "skip-kv-events": SimWorker.skip_kv_events,
        "restart-engine": SimWorker.restart_engine,
    }
)


@asynccontextmanager
async def control_server(workers: Sequence[SimWorker], host: str, port: int) -> AsyncIterator[str]:
    """Gives its URL."""
    selections = {str(number): [worker] for number, worker in enumerate(workers)} | {"all": list(workers)}

    async def stats(request: web.Request) -> web.Response:
        reports = [
            {
                "url": worker.url,
                "running": worker.running,
                "kv_subscribers": worker.kv_subscribers,
                "totals": asdict(worker.engine.totals),
                "load": structs.asdict(worker.engine.load()),
            }
            for worker in workers
        ]
        return web.json_response({"cpu_seconds": time.process_time(), "workers": reports})

    async def act(request: web.Request) -> web.Response:
        which, action = request.match_info["which"], request.match_info["action"]
        if which not in selections:
            raise web.HTTPNotFound(text=f"Name a worker from 0 to {len(workers) - 1}, or all.\n")
        if action not in ACTIONS:
            raise web.HTTPNotFound(text=f"The actions are {', '.join(ACTIONS)}.\n")
        try:
            for worker in selections[which]:
                if inspect.isawaitable(result := ACTIONS[action](worker)):
                    await result
        except SetupError as error:
            raise web.HTTPConflict(text=f"{error}\n") from error
        return web.Response(status=204)

    app = web.Application()
    app.add_routes([web.get("/stats", stats), web.post("/workers/{which}/{action}", act)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise SetupError(f"cannot listen on {host}:{port}: {error}") from error
        yield url_of("http", host, runner.addresses[0][1])
    finally:
        await runner.cleanup()
