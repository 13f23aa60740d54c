"""The responses that this gateway generates with no client waiting."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator

from herder.api.responses.shapes import Json
from herder.core.call import Call
from herder.core.errors import HerderError, NotFound, Unavailable
from herder.server.responses.elsewhere import Elsewhere
from herder.server.responses.generation import Generation
from herder.server.responses.journal import Journal
from herder.server.services import Services
from herder.store.records import State

log = logging.getLogger(__name__)

MAX_HELD_BYTES = 512 * 2**20
"""Of the requests and the history behind them."""
STORE_CHECK_SECS = 5.0


class BackgroundRun:
    def __init__(self, generation: Generation, journal: Journal, size: int) -> None:
        self.generation = generation
        self.journal = journal
        self.size = size
        self.task = asyncio.create_task(self._run())

    def stop(self, reason: HerderError | None = None) -> None:
        def cancel() -> None:
            if not (self.generation.ending or self.task.cancelling()):
                self.generation.stop_reason = reason
                self.task.cancel()

        # A task that is cancelled before its first step never gets to record that.
        asyncio.get_running_loop().call_soon(cancel)

    async def cancel(self) -> None:
        self.stop()
        await asyncio.wait([self.task])

    def snapshot(self) -> Json:
        return self.generation.final or self.generation.writer.snapshot()

    async def _run(self) -> None:
        try:
            await self.generation.run()
        except HerderError:
            pass
        except Exception:
            log.exception("Request %s failed", self.generation.call.id, extra=self.generation.call.logged)
        finally:
            self.journal.close()


class Background:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._runs: dict[tuple[str, str], BackgroundRun] = {}
        self._count = 0
        self._held_bytes = 0
        self._watch: asyncio.Task[None] | None = None
        self.elsewhere = Elsewhere(services.peers.bus, self._runs)
        services.metrics.gauge(
            "herder_background_responses",
            "Unfinished background responses.",
            read=lambda: [((), self._count)],
        )

    def find(self, call: Call, id: str) -> BackgroundRun | None:
        return self._runs.get((call.tenant, id))

    async def start(self, generation: Generation, journal: Journal, size: int) -> BackgroundRun:
        with self._room(size):
            await generation.start()
        generation.writer.announce()
        key = (generation.call.tenant, generation.writer.id)
        run = self._runs[key] = BackgroundRun(generation, journal, size)
        self._hold(1, size)
        run.task.add_done_callback(lambda _: self._hold(-1, -self._runs.pop(key).size))
        if self._watch is None or self._watch.done():
            self._watch = asyncio.create_task(self._follow_store())
        return run

    async def wait_until_idle(self) -> None:
        while self._runs:
            await asyncio.wait([run.task for run in self._runs.values()])

    async def close(self) -> None:
        self._services.store.stop_retrying()
        for run in self._runs.values():
            run.stop(Unavailable("The gateway shut down before this response was finished", code="draining"))
        await self.wait_until_idle()
        if self._watch:
            self._watch.cancel()
            await asyncio.wait([self._watch])

    @contextlib.contextmanager
    def _room(self, size: int) -> Iterator[None]:
        self._services.gate.refuse_if_draining()
        if self._count >= self._services.settings.max_background_responses or (
            self._count and self._held_bytes + size > MAX_HELD_BYTES
        ):
            message = "The gateway holds as many background responses as it can"
            raise HerderError(message, status=429, code="too_many_background_responses", retry_after=1)
        self._hold(1, size)
        try:
            yield
        finally:
            self._hold(-1, -size)

    def _hold(self, count: int, size: int) -> None:
        self._count += count
        self._held_bytes += size

    async def _follow_store(self) -> None:
        """Stops the runs that were cancelled or deleted by way of a gateway that could not reach this one."""
        while self._runs:
            await asyncio.sleep(STORE_CHECK_SECS)
            for (_, id), run in list(self._runs.items()):
                try:
                    state = await self._services.store.get_state(run.generation.call, id)
                except NotFound:
                    run.stop()
                except Unavailable:
                    break
                else:
                    if state is State.FINISHED:
                        run.stop()
