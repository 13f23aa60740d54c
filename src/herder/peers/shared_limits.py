"""Limits that hold for all peers together."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

from herder.peers.bus import Bus
from herder.peers.ledger import Ask, Batch, Ledger, Need, Outcome, Refusal, Slot, Tokens
from herder.peers.limits import Limits

RENEW_SECS = 1.0


class Owner(Protocol):
    async def settle(self, batch: Batch) -> Outcome | None:
        """None if it is out of reach."""


class SharedLimits(Limits):
    """The first owner within reach decides, and if none is, this process. Batches go one at a time."""

    def __init__(self, bus: Bus, owners: Sequence[Owner]) -> None:
        super().__init__()
        self._name = bus.name
        self._owners = owners
        self._last_owner: Owner | None = None
        self._last_resort = Ledger()
        self._held: Counter[str] = Counter()
        self._released = False
        self._debits: list[Tokens] = []
        self._asks: list[tuple[Ask, asyncio.Future[Refusal | None]]] = []
        self._news = asyncio.Event()
        self._tell_freed = bus.channel("freed", bool, lambda *_: self._freed.set())

    def release(self, *needs: Need) -> None:
        super().release(*(need for need in needs if _is_own(need)))
        self._give_back([need for need in needs if not _is_own(need)])

    def debit(self, tokens: Tokens) -> None:
        self._debits.append(tokens)
        self._news.set()

    async def run(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(RENEW_SECS if +self._held else None):
                    await self._news.wait()
            self._news.clear()
            await self.settle()

    async def settle(self) -> None:
        asks = [(ask, answer) for ask, answer in self._asks if not answer.done()]
        batch = Batch(self._name, +self._held, self._waiting, self._debits, [ask for ask, _ in asks])
        released, self._released, self._debits, self._asks = self._released, False, [], []
        outcome = await self._outcome(batch)
        for (ask, answer), refusal in zip(asks, outcome.refusals, strict=True):
            if refusal is None:
                self._held.update(_places(ask.needs))
            if not answer.done():
                answer.set_result(refusal)
            elif refusal is None:
                self._give_back(ask.needs)
        if outcome.awaited and released:
            self._tell_freed.send(True)

    async def _outcome(self, batch: Batch) -> Outcome:
        for owner in self._owners:
            if outcome := await owner.settle(batch):
                before, self._last_owner = self._last_owner, owner
                if before not in (None, owner):
                    await before.settle(Batch(self._name))
                return outcome
        return self._last_resort.settle(batch, time.monotonic())

    async def _take(self, needs: Sequence[Need], in_line: bool) -> Refusal | None:
        own = [need for need in needs if _is_own(need)]
        if (refusal := await super()._take(own, in_line)) or len(own) == len(needs):
            return refusal
        ask = Ask([need for need in needs if not _is_own(need)], in_line)
        answer: asyncio.Future[Refusal | None] = asyncio.get_running_loop().create_future()
        self._asks.append((ask, answer))
        self._news.set()
        try:
            refusal = await answer
        except asyncio.CancelledError:
            granted = not answer.cancelled() and answer.result() is None
            self.release(*(needs if granted else own))
            raise
        if refusal:
            for name, amount in _places(own).items():
                self._account.held[name] -= amount
        return refusal

    def _give_back(self, needs: Sequence[Need]) -> None:
        if places := _places(needs):
            self._held.subtract(places)
            self._released = True
            self._news.set()


def _places(needs: Sequence[Need]) -> dict[str, int]:
    return {need.name: need.amount for need in needs if isinstance(need, Slot)}


def _is_own(need: Need) -> bool:
    return isinstance(need, Slot) and not need.shared
