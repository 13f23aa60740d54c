"""What the tables, columns and keys of history are called in one database."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

FLAG = "--schema-config"

COLUMNS: Mapping[str, tuple[str, ...]] = MappingProxyType(
    {
        "herder_responses": (
            *("tenant", "id", "parent_id", "children", "created_at", "owner", "lease_until"),
            *("context", "input", "output", "body", "events"),
        ),
        "herder_response_items": ("tenant", "response_id", "id"),
        "herder_conversations": ("tenant", "id", "written_at", "appended", "context", "body"),
        "herder_conversation_items": ("tenant", "conversation_id", "place", "id", "context", "item"),
    }
)
"""Of the newest schema, by the names that statements are written with."""


class ExtraColumn(NamedTuple):
    sql_type: str
    value: str | None
    """What each new row gets."""


@dataclass(frozen=True)
class Table:
    name: str
    columns: Mapping[str, str] = field(default_factory=dict)
    """Those that have another name."""
    extra: Mapping[str, ExtraColumn] = field(default_factory=dict)


@dataclass(frozen=True)
class Layout:
    """Names hold only letters, digits and underscores."""

    owner: str = ""
    tables: Mapping[str, Table] = field(default_factory=lambda: {name: Table(name) for name in COLUMNS})
    migrates: bool = True

    @property
    def suffix(self) -> str:
        """Tells apart the bookkeeping of layouts that share a database. Empty for Herder's own names."""
        names = [self.tables[own].name for own in COLUMNS]
        return (
            "" if names == list(COLUMNS) else "_" + hashlib.sha256(" ".join(names).encode()).hexdigest()[:8]
        )
