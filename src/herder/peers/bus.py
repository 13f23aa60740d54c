"""Typed messages between peers: the processes of one gateway, or its replicas."""

import uuid
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec

T = TypeVar("T")
AnswerT = TypeVar("AnswerT")


class Bus:
    """The bus of a process that has no peers. `LinkedBus` is the one that carries anything.

    Topics are declared before the bus starts. What one peer sends arrives in order, or is lost in an outage.
    """

    shared = False
    """Whether there may be peers. If not, do not pay for making messages."""

    def __init__(self) -> None:
        self.name = uuid.uuid4().hex[:12]
        self.on_join: list[Callable[[str], None]] = []
        """Called with a peer that knows nothing of this one: it is new, or back after an outage."""
        self.on_leave: list[Callable[[str], None]] = []
        """Called with a peer that ended, died or is out of reach."""
        self._receivers: dict[str, Callable[[str, msgspec.Raw], None]] = {}
        self._answerers: dict[str, Callable[[msgspec.Raw], object]] = {}

    def channel(self, topic: str, kind: type[T], receive: Callable[[str, T], None]) -> "Channel[T]":
        """`receive` gets the sender's name and each message that another peer sent."""
        decode = msgspec.msgpack.Decoder(kind).decode
        self._receivers[topic] = lambda peer, body: receive(peer, decode(body))
        return Channel(self, topic)

    def question(
        self, topic: str, kind: type[T], answer_kind: type[AnswerT], answer: Callable[[T], AnswerT]
    ) -> "Question[T, AnswerT]":
        """For what each peer keeps to itself until someone wants it."""
        decode = msgspec.msgpack.Decoder(kind).decode
        self._answerers[topic] = lambda body: answer(decode(body))
        return Question(self, topic, answer_kind, answer)

    def send(self, topic: str, message: object, to: str | None) -> None:
        pass

    async def ask(self, topic: str, question: object, to: str | None) -> dict[str, msgspec.Raw]:
        return {}


class Channel(Generic[T]):
    def __init__(self, bus: Bus, topic: str) -> None:
        self._bus = bus
        self._topic = topic

    def send(self, message: T, to: str | None = None) -> None:
        """To one peer or to all others, in a batch with its neighbours. It never waits or fails."""
        self._bus.send(self._topic, message, to)


class Question(Generic[T, AnswerT]):
    def __init__(
        self, bus: Bus, topic: str, answer_kind: type[AnswerT], answer: Callable[[T], AnswerT]
    ) -> None:
        self._bus = bus
        self._topic = topic
        self._decoder: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(answer_kind)
        self._answer = answer

    async def ask(self, question: T) -> list[AnswerT]:
        """This process's own answer, then those of the peers that answered in time."""
        others = await self.ask_others(question)
        return [self._answer(question), *others.values()]

    async def ask_others(self, question: T, to: str | None = None) -> dict[str, AnswerT]:
        """By peer. It also shows that they have dealt with all that was sent before."""
        answers = await self._bus.ask(self._topic, question, to)
        return {peer: self._decoder.decode(body) for peer, body in answers.items()}
