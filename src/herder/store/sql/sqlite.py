"""SQLite: one file that is private to its user, and that the gateways of one machine may share."""

import asyncio
import contextlib
import os
import sqlite3
import sys
import time
from pathlib import Path
from typing import TypeVar

from herder.core.paths import user_path
from herder.store.layout import Layout
from herder.store.sql.database import Session, Work
from herder.store.sql.owners import Owners
from herder.store.sql.sqlite_thread import SqliteThread
from herder.store.sql.statements import Dialect, Statements

T = TypeVar("T")

OLDEST_VERSION = (3, 35)
PRAGMAS = (
    # With a write-ahead log, NORMAL loses no commit when the process dies, and waits for no disk.
    "PRAGMA synchronous = NORMAL",
    "PRAGMA foreign_keys = ON",
    "PRAGMA temp_store = MEMORY",
    "PRAGMA wal_autocheckpoint = 4000",
    f"PRAGMA journal_size_limit = {64 * 2**20}",
)

DIALECT = Dialect(
    bytes="BLOB",
    now="((julianday('now') - 2440587.5) * 86400.0)",
    each="json_each",
    keys_only="WITHOUT ROWID",
    take_turns="SELECT 1",  # Every write transaction has the file to itself.
    list_columns="SELECT name FROM pragma_table_info(?1) WHERE ?2 IS NOT NULL",
    argument="?",
    has_schemas=False,
    literal=lambda text: "'" + text.replace("'", "''") + "'",
)


def default_path() -> str:
    folder = os.environ.get("XDG_DATA_HOME", "")
    if not Path(folder).is_absolute():
        folder = "~/Library/Application Support" if sys.platform == "darwin" else "~/.local/share"
    return f"{folder}/herder/history.sqlite3"


class Sqlite:
    def __init__(self, path: str, timeout_secs: float, layout: Layout) -> None:
        self.statements = Statements(DIALECT, layout)
        self._path = path
        self._timeout_secs = timeout_secs
        self._owners = Owners()
        self.owner = self._owners.name
        self._reader = SqliteThread(self._connect, self.statements.worded, writes=False)
        self._writer = SqliteThread(self._connect, self.statements.worded, writes=True)

    def has_died(self, owner: str) -> bool:
        return owner != self.owner and self._owners.has_died(owner)

    def outage(self, error: Exception) -> str | None:
        if not isinstance(error, sqlite3.Error | OSError):
            return None
        return f"--history-path {self._path}: {getattr(error, 'strerror', None) or error}"

    async def open(self, migrate: Work[None]) -> None:
        async def prepare(session: Session) -> None:
            await migrate(session)
            self._owners.join(Path(f"{self._file()}-owners"))

        await self._writer.run(prepare)

    async def close(self) -> None:
        try:
            await asyncio.gather(self._reader.close(), self._writer.close())
        finally:
            self._owners.leave()

    async def read(self, work: Work[T]) -> T:
        return await self._reader.run(work)

    async def write(self, work: Work[T]) -> T:
        return await self._writer.run(work)

    def _file(self) -> Path:
        try:
            return user_path(self._path).resolve()
        except RuntimeError as error:
            raise OSError(str(error)) from None

    def _connect(self) -> sqlite3.Connection:
        if sqlite3.sqlite_version_info < OLDEST_VERSION:
            raise sqlite3.NotSupportedError(
                f"this Python has SQLite {sqlite3.sqlite_version}; 3.35 is needed"
            )
        file = self._file()
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Never open a file that exists: closing it would drop the locks that SQLite holds in this process.
        with contextlib.suppress(FileExistsError):
            file.touch(mode=0o600, exist_ok=False)
        connection = sqlite3.connect(file, timeout=self._timeout_secs, isolation_level=None)
        try:
            self._use_log(connection)
            for pragma in PRAGMAS:
                connection.execute(pragma)
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    def _use_log(self, connection: sqlite3.Connection) -> None:
        """When two connections switch a new file at once, SQLite fails one of them without waiting."""
        deadline = time.monotonic() + self._timeout_secs
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL").fetchall()
                return
            except sqlite3.OperationalError as error:
                if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
