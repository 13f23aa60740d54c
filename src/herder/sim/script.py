"""What a simulated worker is told to do, and its record of what it was asked."""

import asyncio
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from herder.core.handoff import Role
from herder.core.prompt import TokenIds
from herder.sim.tokenizer import SimTokenizer
from herder.wire.batches import ReceivedItem

T = TypeVar("T")

Piece: TypeAlias = str | int | Sequence[int] | Mapping[str, Any]
"""One message: text, a token id, several ids, or (over HTTP) a chat delta."""


@dataclass(frozen=True)
class Reply:
    content: str | Sequence[Piece] | None = None
    """Text is sent a token at a time, a list a piece at a time. None is the default answer."""
    finish_reason: str | None = None
    """By default the content is followed by the end-of-sequence token, and `stop`."""
    cached_tokens: int | None = None
    """Reported in place of the cache's own count."""


@dataclass(frozen=True)
class RawReply:
    """An HTTP body, written a chunk at a time."""

    chunks: Sequence[bytes]
    status: int = 200
    content_type: str = "text/event-stream"


@dataclass(frozen=True)
class Failure:
    kind: Literal["status", "die", "end"]
    after: int | None = None
    """The messages sent first. None fails the call before its head."""
    status: int | str = 500
    """An HTTP status or the name of a gRPC code. Each front sends its own counterpart."""
    message: str = "Simulated failure"
    done: bool = False
    """Whether an HTTP stream that ends early still sends `[DONE]`."""


class Interrupted(Exception):
    """A call ends before its answer does."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


def refusal(message: str, status: int | str = 400) -> Interrupted:
    return Interrupted(Failure("status", status=status, message=message))


@dataclass(eq=False)
class Hold:
    after: int | None = 0
    """The messages sent first. None withholds the head too."""
    seconds: float | None = None
    """Each call goes on by itself after this long."""
    released: asyncio.Event = field(default_factory=asyncio.Event, repr=False)

    def release(self) -> None:
        self.released.set()


@dataclass(frozen=True)
class Room:
    """Where a request says that a KV cache or an embedding is to be found."""

    host: str
    port: int | None
    number: int
    prefill_rank: int | None = None
    """Where decode looks for prefill."""


@dataclass(eq=False)
class SimCall:
    path: str
    """The HTTP path, or the gRPC method."""
    request: Any
    """The JSON body, or the protobuf message."""
    headers: Mapping[str, str]
    tokenizer: SimTokenizer = field(repr=False)
    body: bytes = field(default=b"", repr=False)
    prompts: Sequence[TokenIds] = field(default=(), repr=False)
    media: Sequence[ReceivedItem] = field(default=(), repr=False)
    cached_tokens: int = 0
    sent: list[int] = field(default_factory=list)
    """The token ids produced for the client so far, over all choices."""
    outcome: Literal["ended", "aborted", "failed"] | None = None
    failure: Failure | None = None
    hold: Hold | None = None

    # A front fills these in from the request, before `Backend.admit`.
    id: str = ""
    rank: int | None = None
    """The data-parallel rank asked for; once admitted, the one that runs it."""
    params: Mapping[str, Any] | None = None
    """A sequential handoff's `kv_transfer_params`."""
    rooms: Sequence[Room] = ()
    """A parallel handoff's, one for each choice of each prompt."""
    embedding_rooms: Mapping[int, Room] = field(default_factory=dict)
    """By the item's place in `media`."""

    # The backend fills these in.
    leg: Role = "regular"
    received: bool = False
    """Whether it was handed its KV cache."""
    receipt: Mapping[str, Any] | None = None
    """The `kv_transfer_params` that prefill returns, set before its last step is sent."""

    @property
    def room(self) -> Room | None:
        return self.rooms[0] if self.rooms else None

    @property
    def prompt_ids(self) -> list[int]:
        return list(self.prompts[0])

    @property
    def prompt(self) -> str:
        return self.tokenizer.decode(self.prompts[0])

    @property
    def aborted(self) -> bool:
        return self.outcome == "aborted"


Responder: TypeAlias = Callable[[SimCall], str | Sequence[Piece] | Reply | RawReply | None]


class Turns(Generic[T]):
    """A queue in which an item may stand for several calls, or (None) for all until another is queued."""

    def __init__(self) -> None:
        self._items: deque[tuple[T, int | None]] = deque()

    def add(self, item: T, times: int | None) -> None:
        if self._items and self._items[-1][1] is None:
            self._items.pop()
        if times != 0:
            self._items.append((item, times))

    def take(self) -> T | None:
        if not self._items:
            return None
        item, times = self._items.popleft()
        if times != 1:
            self._items.appendleft((item, times and times - 1))
        return item


@dataclass
class Script:
    """The three queues advance side by side, so one call can have a reply, a hold and a failure."""

    replies: Turns[Reply | RawReply] = field(default_factory=Turns)
    holds: Turns[Hold] = field(default_factory=Turns)
    failures: Turns[Failure] = field(default_factory=Turns)
    responder: Responder | None = None
    saboteur: Callable[[], Failure | None] | None = None

    def next_failure(self) -> Failure | None:
        return self.failures.take() or (self.saboteur() if self.saboteur else None)

    def next_reply(self, call: SimCall) -> Reply | RawReply:
        reply = self.replies.take() or (self.responder(call) if self.responder else None)
        return reply if isinstance(reply, Reply | RawReply) else Reply(reply)
