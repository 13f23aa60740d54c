"""Rates and concurrency limits that hold for all peers together."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Collection, Sequence

from herder.peers.ledger import TICKET_SECS, Ledger, Need, Refusal, Slot, Tokens

ASK_AGAIN_SECS = TICKET_SECS / 4
HERE = "here"


class Limits:
    """Those of a process that has no peers, where `take` never waits. `SharedLimits` asks an owner.

    A limit exists by being named: every peer gives its size with each call. Cancelling a call takes no slot.
    """

    def __init__(self) -> None:
        self._ledger = Ledger()
        self._waiters: dict[asyncio.Event, Sequence[Need]] = {}

    async def take(self, *needs: Need) -> Refusal | None:
        """Takes all of them now, or none."""
        return await self._take(needs, "")

    async def acquire(self, *needs: Need) -> None:
        """Waits in line until all can be taken. Bound the wait, and let only a queue's head call it."""
        ticket, freed = uuid.uuid4().hex[:16], asyncio.Event()
        self._waiters[freed] = needs
        try:
            while refusal := await self._take(needs, ticket):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(refusal.retry_after, ASK_AGAIN_SECS)):
                        await freed.wait()
                freed.clear()
        except BaseException:
            self._leave_lines(ticket, [need.name for need in needs])
            raise
        finally:
            del self._waiters[freed]

    def release(self, *needs: Need) -> None:
        """Gives back the slots among them."""
        for need in needs:
            if isinstance(need, Slot):
                self._ledger.hold(HERE, need.name, self._ledger.held(HERE, need.name) - 1)
                self._wake([need.name])

    def debit(self, tokens: Tokens) -> None:
        """Charges what turned out to be used, even into debt. A negative amount is a refund."""
        self._ledger.debit(tokens, time.monotonic())

    async def _take(self, needs: Sequence[Need], ticket: str) -> Refusal | None:
        return self._ledger.take(HERE, needs, time.monotonic(), ticket)

    def _leave_lines(self, ticket: str, names: list[str]) -> None:
        self._ledger.leave_lines(ticket, names)
        self._wake(names)

    def _wake(self, names: Collection[str]) -> None:
        for freed, needs in self._waiters.items():
            if any(need.name in names for need in needs):
                freed.set()
