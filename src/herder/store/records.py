"""What the store keeps. Every `body` is JSON that the store never reads."""

import enum
from collections.abc import Mapping, Sequence

from msgspec import Struct

from herder.core.errors import NotFound


class Item(Struct, frozen=True, array_like=True, gc=False):
    id: str
    body: bytes


class State(enum.Enum):
    RUNNING = "running"
    FINISHED = "finished"
    """It ended, well or badly: the body says how."""
    ORPHANED = "orphaned"
    """Its gateway died or gave it up. The body is still the one it was created with; show it as failed."""

    @classmethod
    def of(cls, lease_left_secs: float | None) -> "State":
        if lease_left_secs is None:
            return cls.FINISHED
        return cls.RUNNING if lease_left_secs > 0 else cls.ORPHANED


class StoredResponse(Struct, frozen=True, kw_only=True):
    id: str
    parent_id: str | None
    state: State
    body: bytes
    input: Sequence[Item]
    output: Sequence[Item]
    context: Mapping[str, str]


class Turn(Struct, frozen=True):
    """One response's share of a chain."""

    id: str
    parent_id: str | None
    input: Sequence[Item]
    output: Sequence[Item]


class Conversation(Struct, frozen=True):
    id: str
    body: bytes
    context: Mapping[str, str]


class Page(Struct, frozen=True):
    items: Sequence[Item]
    has_more: bool

    @classmethod
    def first(cls, items: Sequence[Item], limit: int | None) -> "Page":
        return cls(items[:limit], limit is not None and len(items) > limit)

    @classmethod
    def of(cls, items: Sequence[Item], *, after: str | None, limit: int | None, descending: bool) -> "Page":
        """Pages items that are at hand, such as a response's input."""
        ordered = items[::-1] if descending else items
        if after is not None:
            ids = [item.id for item in ordered]
            if after not in ids:
                raise missing("Item", after, param="after")
            ordered = ordered[ids.index(after) + 1 :]
        return cls.first(ordered, limit)


def missing(kind: str, id: str, *, param: str | None = None, code: str | None = None) -> NotFound:
    return NotFound(f"{kind} with id {id[:200]!r} not found", param=param, code=code)
