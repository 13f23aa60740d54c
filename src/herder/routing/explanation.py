"""Why a request went where it did, as `GET /routing/requests` shows it."""

from typing import Literal

from msgspec import Struct

Reason = Literal["new", "changed", "evicted", "moved"]


class Change(Struct, frozen=True):
    """Where a prompt first differs from the earlier one that it continues."""

    part: Literal["tool", "message"]
    index: int
    since_request: str


class CandidateScore(Struct, frozen=True):
    worker_id: str
    cached_tokens: int
    load: int
    score: float | None
    """Lowest wins. None if a filter left it out, or if there was nothing to choose."""


class Leg(Struct, frozen=True, kw_only=True):
    """One worker's part in a request."""

    worker_id: str
    policy: str
    state: Literal["waiting", "running", "done", "failed"]
    first_output_secs: float | None
    duration_secs: float | None
    """Both from the moment of routing."""
    candidates: list[CandidateScore]


class Explanation(Leg, frozen=True, kw_only=True):
    """Of the leg that computes the prompt."""

    request_id: str
    model: str
    age_secs: float
    index: Literal["exact", "approximate"]
    prompt_tokens: int
    expected_cached_tokens: int
    cached_tokens: int | None
    """None until the worker says."""
    reason: Reason | None
    """The reason that most tokens missed for. None if all that can be cached was."""
    missed_tokens: dict[Reason, int]
    changed_at: Change | None
    decode: Leg | None
    """None unless the request is split."""
