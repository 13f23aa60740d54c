"""One sequence for a token engine to generate, and what the engine says back."""

from collections.abc import Sequence
from typing import Literal, Protocol

from msgspec import Struct

from herder.core.handoff import KvLeg, Receipt, Rendezvous
from herder.core.media import MediaItem, MediaLink
from herder.core.prompt import TokenIds
from herder.core.request import Constraint, Sampling


class Job(Struct, kw_only=True):
    id: str
    """Unique to this attempt, whose legs share it."""
    ids: TokenIds
    sampling: Sampling
    """With the model's defaults filled in, and `max_tokens` always set."""
    constraint: Constraint | None = None
    media: Sequence[MediaItem] = ()
    links: Sequence[MediaLink] = ()
    leg: KvLeg | None = None
    embeddings: Sequence[Rendezvous] = ()
    """If set, where an encoder has each of `media`, whose encoder inputs are then not sent."""
    at_once: bool = False
    """Nobody waits for single tokens, so the engine may send them all in one message."""


class Logprob(Struct, frozen=True):
    id: int
    logprob: float | None
    alternatives: tuple[tuple[int, float], ...] = ()


class JobEnd(Struct, frozen=True):
    reason: Literal["stop", "length"]
    stop_token: int | None = None
    receipt: Receipt = Receipt()
    beams: Sequence["Beam"] = ()
    """A search's results, the best first. It gives its sink no tokens."""


class Beam(Struct, frozen=True):
    tokens: Sequence[Logprob]
    end: JobEnd


class TokenSink(Protocol):
    def prefilled(self, cached_tokens: int, prompt_logprobs: Sequence[Logprob] | None) -> None:
        """Called once, before any tokens."""

    def tokens(self, ids: Sequence[int], logprobs: Sequence[Logprob] | None) -> bool:
        """New tokens only, a final stop token included. Returning False aborts the job."""
