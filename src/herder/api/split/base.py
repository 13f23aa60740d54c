"""What the dialects' ways of splitting have in common."""

from abc import ABC, abstractmethod
from typing import Any

import msgspec
from msgspec import Struct

from herder.api.patch import top_level
from herder.core.events import Usage

Json = dict[str, Any]
Fields = dict[str, object]
"""A body's top level. What came from the client stays raw."""


class Prefilled(Struct, frozen=True):
    reply: Json
    usage: Usage | None
    """None if prefill was too late to be heard."""


UNHEARD = Prefilled({}, None)


class SplitBody(ABC):
    """A handoff has one consumer, so each choice becomes a request of its own: a strand."""

    samples: int
    """Of each prompt."""
    strands: list[Fields]

    def __init__(self, body: bytes) -> None:
        self._fields = top_level(body)
        self.streams = bool(self._value("stream"))

    @property
    def merges(self) -> bool:
        return len(self.strands) > 1

    @property
    @abstractmethod
    def scores_prompt(self) -> bool: ...

    @abstractmethod
    def for_prefill(self, strand: int, one_token: bool) -> Fields: ...

    @abstractmethod
    def for_decode(self, strand: int) -> Fields: ...

    @abstractmethod
    def usage(self, reply: Json) -> Usage | None:
        """Of a reply or an event."""

    @abstractmethod
    def cached_tokens(self, reply: Json) -> int | None:
        """None unless the worker says."""

    @abstractmethod
    def amend(self, strand: int, piece: Json, prefilled: Prefilled) -> bool:
        """Changes decode's reply or event in place. Returns False if the client is not to get it yet."""

    @abstractmethod
    def join(self, replies: list[Json]) -> object: ...

    def closing_events(self) -> list[Json]:
        return []

    def _name_strands(self) -> None:
        """SGLang takes the client's `rid` as the request's id, which no two may share."""
        if self.merges and isinstance(name := self._value("rid"), str):
            self.strands = [each | {"rid": f"{name}_{number}"} for number, each in enumerate(self.strands)]

    def _value(self, name: str) -> Any:
        return decoded(self._fields.get(name))


def decoded(value: object) -> Any:
    return msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else value


def sample_seed(seed: int, sample: int) -> int:
    """It stays a signed 64-bit integer. To these workers, -1 asks for no seed."""
    return seed if seed == -1 else (seed + sample + 2**63) % 2**64 - 2**63


def without(fields: Fields, *names: str) -> Fields:
    return {name: value for name, value in fields.items() if name not in names}


def objects(value: object) -> list[Json]:
    """Workers' replies are read leniently."""
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def is_batch(prompt: object) -> bool:
    return isinstance(prompt, list) and bool(prompt) and not isinstance(prompt[0], int)
