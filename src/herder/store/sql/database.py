"""What the shared statements need of a SQL database."""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Protocol, TypeVar

from herder.store.sql.statements import Statements

T = TypeVar("T")


class Session(Protocol):
    async def run(self, statement: str, *arguments: object) -> Sequence[Any]:
        """Returns the rows."""

    async def run_many(self, statement: str, rows: Sequence[Sequence[object]]) -> None: ...


Work = Callable[[Session], Coroutine[Any, Any, T]]
"""It awaits nothing but its session, and may be run again after a rollback."""


class Database(Protocol):
    statements: Statements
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
