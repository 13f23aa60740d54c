"""PostgreSQL, through a pool of asyncpg connections."""

import contextlib
import functools
import os
from collections.abc import AsyncIterator, Sequence
from typing import Any, TypeVar

import asyncpg

from herder.core.errors import HerderError
from herder.store.sql.database import Dialect, Work
from herder.store.urls import bad_url, check_url

T = TypeVar("T")

LOCK = int.from_bytes(b"herder")

DIALECT = Dialect(
    bytes="BYTEA",
    now="date_part('epoch', statement_timestamp())",
    each="json_array_elements_text",
    keys_only="",
    take_turns=f"SELECT pg_advisory_xact_lock({LOCK})",
    # Unlike `to_regclass`, this sees a table that was made while the transaction waited for its turn.
    find_schema_table="""SELECT 1 FROM pg_tables
        WHERE tablename = 'herder_schema' AND schemaname = ANY (current_schemas(FALSE))""",
)


@functools.cache
def _translate(statement: str) -> str:
    return statement.format_map(DIALECT._asdict())


class _Session:
    def __init__(self, connection: "asyncpg.pool.PoolConnectionProxy[asyncpg.Record]") -> None:
        self.connection = connection

    async def run(self, statement: str, *arguments: object) -> Sequence[Any]:
        return await self.connection.fetch(_translate(statement), *arguments)

    async def run_many(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        await self.connection.executemany(_translate(statement), rows)


class Postgres:
    owner = ""

    def __init__(self, url: str, pool_size: int, timeout_secs: float) -> None:
        check_url(url, "--postgres-db-url", "postgresql", "postgres")
        self._url = url
        self._pool_size = pool_size
        self._timeout_secs = timeout_secs
        self._pool: asyncpg.Pool[asyncpg.Record] | None = None

    def has_died(self, owner: str) -> bool:
        return False

    def outage(self, error: Exception) -> str | None:
        if isinstance(error, asyncpg.PostgresError):
            return f"PostgreSQL: {type(error).__name__}, SQLSTATE {error.sqlstate}"
        if isinstance(error, OSError) and error.errno and error.errno > 0:
            return f"PostgreSQL: {os.strerror(error.errno)}"
        if isinstance(error, OSError | asyncpg.InterfaceError | asyncpg.InternalClientError):
            return f"PostgreSQL: {type(error).__name__}"
        return None

    async def open(self, migrate: Work[None]) -> None:
        if self._pool is None:
            self._pool = await asyncpg.create_pool(
                self._url, min_size=0, max_size=self._pool_size, timeout=self._timeout_secs, reset=_keep_as_is
            )
        try:
            await self._transact(migrate, statement_limit_secs=0)
        except ValueError:  # Its message may quote the URL.
            raise bad_url("--postgres-db-url", "postgresql") from None

    async def close(self) -> None:
        if self._pool is not None:
            await self._pool.close()

    async def read(self, work: Work[T]) -> T:
        async with self._session() as session:
            return await work(session)

    async def write(self, work: Work[T]) -> T:
        return await self._transact(work, self._timeout_secs)

    async def _transact(self, work: Work[T], statement_limit_secs: float) -> T:
        async with self._session() as session:
            # The limits free the locks of a gateway that vanishes in mid-transaction.
            await session.connection.execute(
                f"""BEGIN ISOLATION LEVEL READ COMMITTED;
                SET LOCAL statement_timeout = {statement_limit_secs * 1000:.0f};
                SET LOCAL idle_in_transaction_session_timeout = {self._timeout_secs * 1000:.0f}"""
            )
            try:
                result = await work(session)
            except HerderError:
                await session.connection.execute("ROLLBACK")
                raise
            await session.connection.execute("COMMIT")
            return result

    @contextlib.asynccontextmanager
    async def _session(self) -> AsyncIterator[_Session]:
        assert self._pool is not None
        connection = await self._pool.acquire()
        try:
            yield _Session(connection)
        except HerderError:
            raise
        except BaseException:
            # An orderly rollback or release would wait for a server that may be hanging.
            with contextlib.suppress(asyncpg.InterfaceError):
                connection.terminate()
            raise
        finally:
            await self._pool.release(connection)


async def _keep_as_is(connection: object) -> None:
    """No session state outlives a transaction, so the pool's round trip to reset it is saved."""
