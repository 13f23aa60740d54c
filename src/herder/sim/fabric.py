"""The network between simulated workers, over which KV caches and embeddings move.

It knows no protocol, so legs on different transports pair. Give the workers of one set the same `Fabric`.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from herder.core.prompt import TokenIds
from herder.sim.script import refusal

REMEMBERED_ROOMS = 100_000

Side = Literal["prefill", "decode", "encoder", "encoded"]


@dataclass(frozen=True, kw_only=True)
class Cargo:
    """A prompt's KV cache or an item's embedding, and who made it."""

    owner: str
    host: str
    port: int
    rank: int = 0
    prompt: "TokenIds | None" = None
    hashes: tuple[str, ...] = ()
    """Of the media in it."""


@dataclass(eq=False)
class Meeting:
    """One room of a parallel handoff."""

    present: int = 0
    decode_came: asyncio.Event = field(default_factory=asyncio.Event)
    filled: asyncio.Event = field(default_factory=asyncio.Event)
    cargo: Cargo | None = None


@dataclass(frozen=True)
class _Held:
    cargo: Cargo
    free: Callable[[], None]
    timer: asyncio.TimerHandle


class Fabric:
    def __init__(self, ttl: float = 30.0, timeout: float = 30.0) -> None:
        self.ttl = ttl
        """How long an unclaimed handoff or embedding is kept, in seconds."""
        self.timeout = timeout
        """How long a leg waits for another before it fails."""
        self.moved = 0
        """Prompts whose KV cache reached decode."""
        self.moved_embeddings = 0
        self.recomputed = 0
        """Prompts that a decode leg had to compute itself."""
        self.expired = 0
        self.mismatched = 0
        """Legs that were pointed at the wrong worker, prompt or item, or at a room that was used before."""
        self._held: dict[Hashable, _Held] = {}
        self._awaited: dict[Hashable, asyncio.Event] = {}
        self._meetings: dict[int, Meeting] = {}
        self._used: OrderedDict[tuple[Side, int], None] = OrderedDict()

    @property
    def pending(self) -> int:
        """The handoffs and embeddings that are held or waited for, and the rooms with a leg in them."""
        return len(self._held) + len(self._awaited) + len(self._meetings)

    def expire(self) -> None:
        """As if the TTL of all that is held had passed."""
        for key in list(self._held):
            self._expire(key)

    def hold(self, key: Hashable, cargo: Cargo, free: Callable[[], None] = lambda: None) -> None:
        """Keeps the cargo for one claim. `free` is called once, when it is claimed or dropped."""
        self.claim(key)
        timer = asyncio.get_running_loop().call_later(self.ttl, self._expire, key)
        self._held[key] = _Held(cargo, free, timer)
        if key in self._awaited:
            self._awaited[key].set()

    def peek(self, key: Hashable) -> Cargo | None:
        return self._held[key].cargo if key in self._held else None

    def claim(self, key: Hashable) -> Cargo | None:
        if (held := self._held.pop(key, None)) is None:
            return None
        held.timer.cancel()
        held.free()
        return held.cargo

    async def await_claim(self, key: Hashable, what: str) -> Cargo:
        try:
            while (cargo := self.claim(key)) is None:
                self._awaited[key] = asyncio.Event()
                await self.wait(self._awaited[key], what)
            return cargo
        finally:
            self._awaited.pop(key, None)

    def drop_all_of(self, owner: str) -> None:
        for key in [key for key, held in self._held.items() if held.cargo.owner == owner]:
            self.claim(key)

    def use_room(self, side: Side, room: int) -> None:
        if (side, room) in self._used:
            raise self.mismatch(f"Room {room} was used before")
        self._used[side, room] = None
        if len(self._used) > REMEMBERED_ROOMS:
            self._used.popitem(last=False)

    @contextmanager
    def meeting(self, side: Side, room: int) -> Iterator[Meeting]:
        """A leg that leaves tells the other nothing: ending that one is the gateway's job."""
        self.use_room(side, room)
        meeting = self._meetings.setdefault(room, Meeting())
        meeting.present += 1
        try:
            yield meeting
        finally:
            meeting.present -= 1
            if not meeting.present:
                del self._meetings[room]

    async def wait(self, event: asyncio.Event, what: str) -> None:
        try:
            async with asyncio.timeout(self.timeout):
                await event.wait()
        except TimeoutError:
            raise refusal(f"Timed out waiting for {what}", 500) from None

    def mismatch(self, message: str) -> Exception:
        """A real engine would hang or talk nonsense."""
        self.mismatched += 1
        return refusal(message, 500)

    def _expire(self, key: Hashable) -> None:
        if self.claim(key):
            self.expired += 1
