"""Typed messages between peers: the processes of one gateway, and those of its replicas."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Awaitable, Callable, Collection
from typing import Generic, Protocol, TypeVar

import msgspec
from msgspec import Raw, Struct
from msgspec.msgpack import Decoder, encode

log = logging.getLogger(__name__)

T = TypeVar("T")
AnswerT = TypeVar("AnswerT")

BATCH_SECS = 0.002
ANSWER_SECS = 2.0
MAX_ANSWERING = 16_384
_ANSWER = ""


class Entry(Struct, array_like=True, gc=False):
    topic: str
    body: Raw
    serial: int = 0
    """Of a question, and of its answers."""


class Carrier(Protocol):
    """Takes packets to some of the peers: in order, or not at all in an outage."""

    near: bool
    """Whether its peers are this gateway's own processes."""

    def send(self, packet: bytes, to: str | None) -> None: ...


class Bus:
    """With no carrier it has no peers, and costs nothing. Topics are declared before a carrier starts."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.peers: dict[str, Carrier] = {}
        self.on_join: list[Callable[[str], None]] = []
        """Called with a peer that knows nothing of this one: it is new, or back after an outage."""
        self.on_leave: list[Callable[[str], None]] = []
        """Called with a peer that ended, died or is out of reach."""
        self._receivers: dict[str, Callable[[str, Raw], None]] = {}
        self._answerers: dict[str, Callable[[Raw], Awaitable[object]]] = {}
        self._outbox: list[tuple[str | None, Entry]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._serials = itertools.count(1)
        self._asked: dict[int, dict[str, asyncio.Future[Raw | None]]] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self._decode = Decoder(list[Entry]).decode

    def channel(self, topic: str, kind: type[T], receive: Callable[[str, T], None]) -> "Channel[T]":
        """`receive` gets the sender's name and each message that another peer sent."""
        decode = Decoder(kind).decode
        self._receivers[topic] = lambda peer, body: receive(peer, decode(body))
        return Channel(self, topic)

    def question(
        self, topic: str, kind: type[T], answer_kind: type[AnswerT], answer: Callable[[T], Awaitable[AnswerT]]
    ) -> "Question[T, AnswerT]":
        """For what each peer keeps to itself until someone wants it."""
        decode = Decoder(kind).decode
        self._answerers[topic] = lambda body: answer(decode(body))
        return Question(self, topic, answer_kind, answer)

    @property
    def processes(self) -> list[str]:
        return [peer for peer, carrier in self.peers.items() if carrier.near]

    def send(self, topic: str, message: object, to: str | None, serial: int = 0) -> None:
        self._outbox.append((to, Entry(topic, Raw(encode(message)), serial)))
        if serial:
            self.flush()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(BATCH_SECS, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        outbox, self._outbox, self._timer = self._outbox, [], None
        for to, run in itertools.groupby(outbox, lambda pair: pair[0]):
            packet = encode([entry for _, entry in run])
            if to is None:
                for carrier in set(self.peers.values()):
                    carrier.send(packet, None)
            elif to in self.peers:
                self.peers[to].send(packet, to)

    async def ask(self, topic: str, question: object, peers: Collection[str]) -> dict[str, Raw]:
        serial, loop = next(self._serials), asyncio.get_running_loop()
        waiting = self._asked[serial] = {peer: loop.create_future() for peer in peers if peer in self.peers}
        try:
            for peer in waiting:
                self.send(topic, question, peer, serial)
            if waiting:
                await asyncio.wait(waiting.values(), timeout=ANSWER_SECS)
        finally:
            del self._asked[serial]
        answers = {peer: answer.result() for peer, answer in waiting.items() if answer.done()}
        return {peer: body for peer, body in answers.items() if body is not None}

    def joined(self, peer: str, carrier: Carrier) -> None:
        self.left(peer)
        self.flush()  # What was said before is not for it: `on_join` tells it how things stand.
        self.peers[peer] = carrier
        for callback in self.on_join:
            callback(peer)

    def left(self, peer: str) -> None:
        if self.peers.pop(peer, None):
            for serial in self._asked:
                self._answered(serial, peer, None)
            for callback in self.on_leave:
                callback(peer)

    def received(self, peer: str, packet: bytes | Raw, carrier: Carrier) -> None:
        """A topic that this release does not know, or a message that it cannot read, is passed over."""
        with contextlib.suppress(msgspec.DecodeError):
            for entry in self._decode(packet):
                try:
                    self._take(peer, entry, carrier)
                except Exception:
                    log.exception("A peer's message about %s was not understood", entry.topic)

    async def close(self) -> None:
        self.flush()
        for task in self._answering:
            task.cancel()
        await asyncio.gather(*self._answering, return_exceptions=True)

    def _take(self, peer: str, entry: Entry, carrier: Carrier) -> None:
        if entry.topic == _ANSWER:
            self._answered(entry.serial, peer, entry.body)
        elif not entry.serial:
            if peer in self.peers and (receive := self._receivers.get(entry.topic)):
                receive(peer, entry.body)
        elif entry.topic in self._answerers and len(self._answering) < MAX_ANSWERING:
            task = asyncio.create_task(self._answer(peer, entry, carrier))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)

    async def _answer(self, peer: str, asked: Entry, carrier: Carrier) -> None:
        try:
            answer = Raw(encode(await self._answerers[asked.topic](asked.body)))
        except Exception:
            log.exception("A peer's question about %s was not answered", asked.topic)
        else:
            self.flush()
            carrier.send(encode([Entry(_ANSWER, answer, asked.serial)]), peer)

    def _answered(self, serial: int, peer: str, body: Raw | None) -> None:
        if (answer := self._asked.get(serial, {}).get(peer)) and not answer.done():
            answer.set_result(body)


class Channel(Generic[T]):
    def __init__(self, bus: Bus, topic: str) -> None:
        self._bus = bus
        self._topic = topic

    def send(self, message: T, to: str | None = None) -> None:
        """To one peer or to all others, in a batch with its neighbours. It never waits or fails."""
        if self._bus.peers:
            self._bus.send(self._topic, message, to)


class Question(Generic[T, AnswerT]):
    def __init__(
        self, bus: Bus, topic: str, answer_kind: type[AnswerT], answer: Callable[[T], Awaitable[AnswerT]]
    ) -> None:
        self._bus = bus
        self._topic = topic
        self._decoder = Decoder(answer_kind)
        self._answer = answer

    async def ask_processes(self, question: T) -> list[AnswerT]:
        """This process's own answer, then those of the gateway's other processes."""
        others = await self.ask(question, self._bus.processes)
        return [await self._answer(question), *others.values()]

    async def ask(self, question: T, peers: Collection[str] | None = None) -> dict[str, AnswerT]:
        """The answers that came in time, by default of all peers. Each has dealt with all that was sent."""
        answers = await self._bus.ask(self._topic, question, self._bus.peers if peers is None else peers)
        return {peer: self._decoder.decode(body) for peer, body in answers.items()}
