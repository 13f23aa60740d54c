"""Reads `--schema-config`, whose keys are SMG's. Each is honoured, or refused by name."""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import msgspec

from herder.settings.values import did_you_mean
from herder.settings.yaml_nodes import Node, read_yaml
from herder.store.layout import COLUMNS, ExtraColumn, Layout, Table

LONGEST_NAME = 56
"""PostgreSQL cuts names at 63 characters, and an index adds up to 7 to its table's."""

_NAME = re.compile(rf"\w{{1,{LONGEST_NAME}}}", re.ASCII)
# A type alone: a constraint or a comma could reach other columns and tables.
_TYPE = re.compile(
    r"[A-Z]\w*( PRECISION| VARYING)? ?(\((?P<size>\d{1,9})(, ?\d{1,9})?\))?( WITH(OUT)? TIME ZONE)?", re.ASCII
)


class _Section(NamedTuple):
    table: str
    synonyms: Mapping[str, str]
    """SMG's names for columns of that table."""
    absent: tuple[str, ...]
    """SMG's columns that it lacks."""


_SECTIONS = MappingProxyType(
    {
        "responses": _Section(
            "herder_responses",
            {"previous_response_id": "parent_id", "raw_response": "body"},
            ("conversation_id", "safety_identifier", "model"),
        ),
        "conversations": _Section("herder_conversations", {"metadata": "body"}, ("created_at",)),
        "conversation_items": _Section(
            "herder_conversation_items",
            {"content": "item"},
            ("response_id", "item_type", "role", "status", "created_at"),
        ),
        "conversation_item_links": _Section(
            "herder_response_items", {"item_id": "id"}, ("conversation_id", "added_at")
        ),
    }
)


def read_layout(path: str, has_columns: bool) -> Layout:
    keys = read_yaml(path).keys("owner", "version", "auto_migrate", *_SECTIONS)
    if keys["version"].number(0):
        raise keys["version"].error("counts SMG's migrations; remove it, as Herder records its own version")
    tables: dict[str, Table] = {}
    for key, section in _SECTIONS.items():
        table = _table(keys[key], section, has_columns)
        others = {*COLUMNS, *(other.name for other in tables.values())} - {section.table}
        if table.name in others or table.name.startswith("herder_schema"):
            raise keys[key].error(f"cannot use the table {table.name}, which is the name of another")
        tables[section.table] = table
    owner = _name(keys["owner"]) if keys["owner"] else ""
    return Layout(owner, tables, keys["auto_migrate"].flag(default=True))


def _table(node: Node, section: _Section, has_columns: bool) -> Table:
    keys = node.keys("table", "columns", "extra_columns", "skip_columns")
    for key in () if has_columns else ("columns", "extra_columns"):
        if keys[key].entries():
            raise keys[key].error("has no meaning in Redis, where Herder's fields are fixed; remove it")
    for skipped in keys["skip_columns"].items():
        if _column(skipped.text(), skipped, section):
            raise skipped.error(f"names {skipped.text()}, which Herder cannot do without")

    renamed: dict[str, str] = {}
    for key, value in keys["columns"].entries(str.lower).items():
        if not (column := _column(key, value, section)):
            raise value.error("cannot be renamed, since Herder has no such column; remove it")
        if column in renamed:
            raise value.error(f"renames the column {column} a second time")
        renamed[column] = _name(value).lower()
    extra = {
        _name(value, key).lower(): _extra_column(value)
        for key, value in keys["extra_columns"].entries(str.lower).items()
    }
    names = [*(renamed.get(column, column) for column in COLUMNS[section.table]), *extra]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise node.error(f"would have two columns named {repeated}")
    return Table(_name(keys["table"]).lower() if keys["table"] else section.table, renamed, extra)


def _column(name: str, node: Node, section: _Section) -> str | None:
    """Herder's name for it, or None for a column that only SMG has."""
    known: dict[str, str | None] = dict.fromkeys(section.absent)
    known |= {column: column for column in COLUMNS[section.table]} | dict(section.synonyms)
    if name.lower() not in known:
        raise node.error(f"names the unknown column {name[:LONGEST_NAME]!r}{did_you_mean(name, known)}")
    return known[name.lower()]


def _extra_column(node: Node) -> ExtraColumn:
    keys = node.keys("sql_type", "default_value")
    if not (sql_type := _TYPE.fullmatch(" ".join(keys["sql_type"].text().upper().split()))):
        raise keys["sql_type"].error("must be a type alone, such as TEXT or VARCHAR(128)")
    if not (default := keys["default_value"]):
        return ExtraColumn(sql_type[0], None)
    value = default.verbatim() if default.is_scalar() else msgspec.json.encode(default.json()).decode()
    if "\0" in value or ("CHAR" in sql_type[0] and len(value) > int(sql_type["size"] or len(value))):
        raise default.error(f"does not fit {sql_type[0]}")
    return ExtraColumn(sql_type[0], value)


def _name(node: Node, key: str | None = None) -> str:
    if not _NAME.fullmatch(name := node.text() if key is None else key):
        raise node.error(f"must be a name of up to {LONGEST_NAME} ASCII letters, digits and underscores")
    return name
