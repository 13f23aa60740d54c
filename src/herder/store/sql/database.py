"""What the shared statements need of a SQL database.

Statements number their arguments `$1`, `$2`, and write `{word}` where the dialects differ.
"""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

T = TypeVar("T")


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
    find_schema_table: str


class Session(Protocol):
    async def run(self, statement: str, *arguments: object) -> Sequence[Any]:
        """Returns the rows."""

    async def run_many(self, statement: str, rows: Sequence[Sequence[object]]) -> None: ...


Work = Callable[[Session], Coroutine[Any, Any, T]]
"""It awaits nothing but its session, and may be run again after a rollback."""


class Database(Protocol):
    owner: str
    """Names this gateway in the responses that it runs."""

    def has_died(self, owner: str) -> bool:
        """Whether that gateway is known to be gone. Call it from within some work: it may block."""

    def outage(self, error: Exception) -> str | None: ...

    async def open(self, migrate: Work[None]) -> None: ...

    async def close(self) -> None: ...

    async def read(self, work: Work[T]) -> T:
        """Each statement sees what was committed when it began."""

    async def write(self, work: Work[T]) -> T:
        """One transaction."""
