"""Words the shared statements for one database: in its dialect, and with its names.

Statements number their arguments `$1`, `$2`, and write `{word}` where the dialects differ. They use Herder's
own names. A column belongs to the last table before it that has such a column, or else to the next.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from herder.store.layout import COLUMNS, Layout

VERSION_TABLE = "herder_schema"

_WORD = re.compile(r'"[^"]*"|\b[a-z_]+\b')
_INSERT = re.compile(r"(INSERT INTO (\w+)\s+\()([^)]*\)\s+(?:VALUES \(|SELECT ))")


class Dialect(NamedTuple):
    bytes: str
    now: str
    """Seconds since 1970 on the database's clock, which every gateway shares."""
    each: str
    """The function from a JSON array of strings to a table with the column `value`."""
    keys_only: str
    """Follows the definition of a table that is all primary key."""
    take_turns: str
    """A statement that makes other transactions that run it wait for this one."""
    list_columns: str
    """A statement that takes a table's name and its owner, which may be empty."""
    argument: str
    """What stands before an argument's number."""
    has_schemas: bool
    """If not, an owner's name opens those of its tables."""
    literal: Callable[[str], str]


class Statements:
    def __init__(self, dialect: Dialect, layout: Layout) -> None:
        self.layout = layout
        self.owner = layout.owner.lower()
        prefix = f"{self.owner}_" if self.owner and not dialect.has_schemas else ""
        self.names = {own: prefix + table.name for own, table in layout.tables.items()}
        self.names[VERSION_TABLE] = prefix + VERSION_TABLE + layout.suffix
        self._dialect = dialect
        self._worded: dict[str, str] = {}

    def worded(self, statement: str) -> str:
        """Statements are constants, which bounds the cache."""
        if statement not in self._worded:
            self._worded[statement] = self._word(statement)
        return self._worded[statement]

    def _word(self, statement: str) -> str:
        dialect, insert = self._dialect, _INSERT.search(statement)
        extra = self.layout.tables[insert[2]].extra if insert else {}
        values = {name: column.value for name, column in extra.items() if column.value is not None}
        statement = self._renamed(_INSERT.sub(r"\1{extra_names}\3{extra_values}", statement))
        # The operator's values go in last, so that nothing reads them as a part of the statement.
        return statement.replace("$", dialect.argument).format(
            **dialect._asdict(),
            extra_names="".join(f'"{name}", ' for name in values),
            extra_values="".join(f"{dialect.literal(value)}, " for value in values.values()),
        )

    def _renamed(self, statement: str) -> str:
        tables = [word for word in _WORD.finditer(statement) if word[0] in COLUMNS]
        schema = f'"{self.owner}".' if self.owner and self._dialect.has_schemas else ""

        def rename(match: re.Match[str]) -> str:
            word = match[0]
            if word in self.names:
                return f'{schema}"{self.names[word]}"'
            if indexed := next((own for own in COLUMNS if word.startswith(f"{own}_")), None):
                return f'"{self.names[indexed]}{word.removeprefix(indexed)}"'
            holders = [table for table in tables if word in COLUMNS[table[0]]]
            if not holders:
                return word
            holder = next((table for table in holders[::-1] if table.start() < match.start()), holders[0])
            return f'"{self.layout.tables[holder[0]].columns.get(word, word)}"'

        return _WORD.sub(rename, statement)
