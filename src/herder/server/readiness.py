"""Whether the gateway can serve, whichever of its processes gets the next connection."""

import asyncio
import contextlib

from herder.peers.bus import Bus
from herder.pipeline.catalog import Catalog
from herder.pipeline.gate import Gate

PATIENCE_SECS = 0.5
"""For the other processes to answer. Kubernetes gives a probe one second."""


class Readiness:
    def __init__(self, gate: Gate, catalog: Catalog, bus: Bus) -> None:
        self._gate = gate
        self._catalog = catalog
        self._question = bus.question("ready", bool, str, self._answer)
        self.listening = False
        """A process that takes no connections yet does not hold the others back."""

    def own_objection(self) -> str | None:
        return "draining" if self._gate.draining else self._catalog.unready_reason()

    async def objection(self) -> str | None:
        if reason := self.own_objection():
            return reason
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_SECS):
                return max(await self._question.ask_processes(True)) or None
        return None

    async def _answer(self, _: bool) -> str:
        return (self.listening and self.own_objection()) or ""
