"""Rates and concurrency limits."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from herder.peers.ledger import PLACE_SECS, Account, Ledger, Need, Refusal, Slot, Tokens

T = TypeVar("T")

ASK_AGAIN_SECS = PLACE_SECS / 4


class Limits:
    """Those of a process that has no peers, where `take` never waits. `SharedLimits` asks an owner.

    A limit exists by being named: every peer gives its size with each call. Cancelling a call takes no slot.
    """

    def __init__(self) -> None:
        self._ledger = Ledger()
        self._account = self._ledger.accounts[""] = Account()
        self._freed = asyncio.Event()
        self._waiting = False

    async def take(self, *needs: Need) -> Refusal | None:
        """Takes all of them now, or none."""
        return await self._take(needs, False)

    def take_own(self, slot: Slot) -> bool:
        """The quick way to a slot that is not shared."""
        held = self._account.held
        if (count := held.get(slot.name, 0) + slot.amount) <= slot.limit:
            held[slot.name] = count
            return True
        return False

    def release_own(self, slot: Slot) -> None:
        self._account.held[slot.name] -= slot.amount
        if self._waiting:
            self._freed.set()

    async def acquire(self, choices: Callable[[], Mapping[T, Sequence[Need]]]) -> T | None:
        """Waits in line until one of the choices can be taken, or none is left. One caller at a time."""
        self._waiting = True
        try:
            while wanted := choices():
                self._freed.clear()
                wait = ASK_AGAIN_SECS
                for choice, needs in wanted.items():
                    if (refusal := await self._take(needs, True)) is None:
                        return choice
                    wait = min(wait, refusal.retry_after)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(wait):
                        await self._freed.wait()
            return None
        finally:
            self._waiting = False

    def release(self, *needs: Need) -> None:
        """Gives back the slots among them."""
        for need in needs:
            if isinstance(need, Slot):
                self._account.held[need.name] -= need.amount
        self._freed.set()

    def debit(self, tokens: Tokens) -> None:
        """Charges what turned out to be used, even into debt. A negative amount is a refund."""
        self._ledger.debit(tokens, time.monotonic())

    async def _take(self, needs: Sequence[Need], in_line: bool) -> Refusal | None:
        return self._ledger.take(self._account, needs, in_line, time.monotonic())
