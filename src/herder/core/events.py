"""The answer to a request, as synchronous events. A whole reply is the same events, collected."""

import enum
from collections.abc import Sequence
from typing import Literal, Protocol

from msgspec import Struct

from herder.core.errors import HerderError


class PartKind(enum.Enum):
    TEXT = "text"
    REASONING = "reasoning"
    TOOL_CALL = "tool_call"


class PartStart(Struct, frozen=True):
    kind: PartKind
    call_id: str = ""
    name: str = ""


TEXT = PartStart(PartKind.TEXT)
REASONING = PartStart(PartKind.REASONING)


class Usage(Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0
    """The part of `prompt_tokens` that the worker had cached."""
    reasoning_tokens: int = 0
    """The part of `completion_tokens` spent on reasoning."""

    def add(self, other: "Usage") -> None:
        self.prompt_tokens += other.prompt_tokens
        self.completion_tokens += other.completion_tokens
        self.cached_tokens += other.cached_tokens
        self.reasoning_tokens += other.reasoning_tokens


class TokenLogprob(Struct, frozen=True):
    id: int
    piece: bytes
    """The token's bytes, which need not be whole characters."""
    logprob: float | None
    """None for a prompt's first token."""
    alternatives: tuple["TokenLogprob", ...] = ()


class PromptEcho(Struct, frozen=True):
    """What the worker read. `text` is set for plain prompts, `logprobs` where they were asked for."""

    ids: Sequence[int] = ()
    cached_tokens: int = 0
    text: str | None = None
    logprobs: Sequence[TokenLogprob] | None = None


FinishReason = Literal["stop", "length", "tool_calls", "content_filter"]


class Finish(Struct, frozen=True):
    reason: FinishReason
    matched: str | int | None = None
    """The caller's stop string or stop token that ended the choice."""
    completion_tokens: int = 0
    cumulative_logprob: float | None = None


class Events(Protocol):
    """Per choice: `begin`, any number of parts (`open`, `delta`s, `close`; one at a time), then `finish`.

    Choices interleave. `token_ids` and `logprobs` come before the deltas that those tokens yield, if any.
    """

    def begin(self, choice: int, prompt: PromptEcho) -> None: ...

    def open(self, choice: int, part: PartStart) -> None: ...

    def delta(self, choice: int, text: str) -> None:
        """More of the open part, never empty: text, or a piece of a tool call's JSON arguments."""

    def token_ids(self, choice: int, ids: Sequence[int]) -> None: ...

    def logprobs(self, choice: int, entries: Sequence[TokenLogprob]) -> None: ...

    def close(self, choice: int, complete: bool = True) -> None:
        """`complete` is False for a part that was cut off."""

    def finish(self, choice: int, finish: Finish) -> None: ...


class Sink(Events, Protocol):
    """The events of a whole request. Its owner calls `end` or `fail`, exactly once."""

    def heartbeat(self) -> None:
        """Write something that keeps a silent stream open. It may come at any time, also before `begin`."""

    def end(self, usage: Usage) -> None: ...

    def fail(self, error: HerderError) -> None:
        """Tell a stream that has started of its failure. Earlier failures become an HTTP status."""


class Output(Protocol):
    """Where a sink's bytes go: either any number of `write`s or one `send`."""

    def write(self, events: bytes) -> None:
        """Whole server-sent events. The first call sends the response head."""

    def send(self, body: bytes, status: int = 200, content_type: str = "application/json") -> None: ...
