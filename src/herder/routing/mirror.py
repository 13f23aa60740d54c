"""Tells peers of each placement, and books theirs, so that all see the same loads and prefixes."""

import itertools
from array import array
from collections.abc import Callable
from typing import Self

from msgspec import Struct

from herder.core.handoff import Role
from herder.peers.bus import Bus
from herder.routing.booking import Booking
from herder.routing.candidate import Candidate
from herder.routing.fingerprint import Fingerprint, Outline
from herder.routing.policy import Pin, Placement


class Placed(Struct, array_like=True, gc=False, tag=0):
    """Hashes and counts. No text or token of a prompt leaves its process."""

    request_id: str
    url: str
    model: str
    role: Role
    prefills: bool
    streams: bool
    uncached: float
    cached: int
    deepest: int
    pin: Pin | None
    keys: bytes
    grain: int
    length: int
    is_text: bool
    reportable: bool
    first_item: int | None
    outline: bytes
    tools: int
    last_reply: int | None
    number: int = 0

    @classmethod
    def of(
        cls,
        placement: Placement,
        chosen: Candidate,
        role: Role,
        prefills: bool,
        streams: bool,
        uncached: float,
    ) -> Self:
        prompt, outline = placement.prompt, placement.prompt.outline
        return cls(
            *(placement.call.id, chosen.worker.url, placement.model, role, prefills, streams, uncached),
            *(chosen.cached, placement.deepest, placement.pin),
            *(prompt.keys.tobytes(), prompt.grain, prompt.length),
            *(prompt.is_text, prompt.reportable, prompt.first_item),
            *(outline.hashes.tobytes(), outline.tools, outline.last_reply),
        )

    def prompt(self) -> Fingerprint:
        prompt = Fingerprint.of_keys(self.model, array("Q", self.keys), self.grain, self.length)
        prompt.is_text, prompt.reportable, prompt.first_item = self.is_text, self.reportable, self.first_item
        prompt.outline = Outline(array("Q", self.outline), self.tools, self.last_reply)
        return prompt


class Prefilled(Struct, array_like=True, gc=False, tag=1):
    number: int


class Released(Struct, array_like=True, gc=False, tag=2):
    number: int
    read: bool


News = Placed | Prefilled | Released


class Mirror:
    def __init__(
        self, bus: Bus, book: Callable[[Placed], Booking | None], clock: Callable[[], float]
    ) -> None:
        self._book = book
        self._clock = clock
        self._own: dict[Booking, Placed] = {}
        self._numbers = itertools.count()
        self._theirs: dict[str, dict[int, Booking]] = {}
        self._early: dict[tuple[str, int], list[News]] = {}
        """Of requests on workers that this process has yet to meet."""
        self._channel = bus.channel("placements", News, self._receive)  # type: ignore[arg-type]
        bus.on_join.append(self._catch_up)
        bus.on_leave.append(self._clear)

    def placed(self, booking: Booking, placed: Placed) -> None:
        placed.number = next(self._numbers)
        self._own[booking] = placed
        self._channel.send(placed)

    def prefilled(self, booking: Booking) -> None:
        self._channel.send(Prefilled(self._own[booking].number))

    def released(self, booking: Booking, read: bool) -> None:
        self._channel.send(Released(self._own.pop(booking).number, read))

    def worker_joined(self) -> None:
        early, self._early = self._early, {}
        for (peer, _), told in early.items():
            for news in told:
                self._receive(peer, news)

    def _catch_up(self, peer: str) -> None:
        for booking, placed in self._own.items():
            self._channel.send(placed, peer)
            if not booking.waiting:
                self._channel.send(Prefilled(placed.number), peer)

    def _clear(self, peer: str) -> None:
        self._early = {key: told for key, told in self._early.items() if key[0] != peer}
        for booking in self._theirs.pop(peer, {}).values():
            self._release(booking, True)

    def _receive(self, peer: str, news: News) -> None:
        bookings = self._theirs.setdefault(peer, {})
        booking = bookings.get(news.number)
        if isinstance(news, Placed):
            if booking is None and (booking := self._book(news)):
                bookings[news.number] = booking
                booking.candidate.worker.load += 1
                booking.candidate.worker.peers_load += 1
            elif booking is None:
                self._early[peer, news.number] = [news]
        elif booking is None:
            if (told := self._early.pop((peer, news.number), None)) and isinstance(news, Prefilled):
                self._early[peer, news.number] = [told[0], news]
        elif isinstance(news, Released):
            self._release(bookings.pop(news.number), news.read)
        elif booking.waiting:
            booking.prefilled(self._clock())

    def _release(self, booking: Booking, read: bool) -> None:
        booking.candidate.worker.load -= 1
        booking.candidate.worker.peers_load -= 1
        booking.released(read, self._clock())
