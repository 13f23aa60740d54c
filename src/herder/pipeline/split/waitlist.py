"""Requests that wait for room on a worker."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

RECHECK_SECS = 0.1
"""A new worker brings room too, and ends no lease."""


class Waitlist:
    """First come, first served. Its length is bounded by the gateway's limit on requests."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()
        self.length = 0

    def wake(self) -> None:
        self._freed.set()

    async def wait(self, attempt: Callable[[], T | None], seconds: float) -> T | None:
        """The first result of `attempt` that is not None, or None once the time is up."""
        self.length += 1
        try:
            async with asyncio.timeout(seconds), self._turn:
                while (result := attempt()) is None:
                    self._freed.clear()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(RECHECK_SECS):
                            await self._freed.wait()
                return result
        except TimeoutError:
            return None
        finally:
            self.length -= 1
