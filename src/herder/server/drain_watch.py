"""The word that tells open WebSockets of a shutdown."""

import asyncio

from herder.pipeline.gate import Gate

DRAIN_POLL_SECS = 0.1


class DrainWatch:
    """One timer for all open sockets, which runs only while there are any."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._began = asyncio.Event()
        self._waiting = 0
        self._timer: asyncio.TimerHandle | None = None

    async def wait(self) -> None:
        self._waiting += 1
        try:
            if self._timer is None:
                self._check()
            await self._began.wait()
        finally:
            self._waiting -= 1

    def _check(self) -> None:
        self._timer = None
        if self._gate.draining:
            self._began.set()
        elif self._waiting:
            self._timer = asyncio.get_running_loop().call_later(DRAIN_POLL_SECS, self._check)
