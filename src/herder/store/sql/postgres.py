"""PostgreSQL, through a pool of asyncpg connections."""

import contextlib
import os
import re
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, TypeVar

import asyncpg

from herder.core.errors import HerderError, SetupError
from herder.store.layout import FLAG, Layout
from herder.store.sql.database import Session, Work
from herder.store.sql.statements import Dialect, Statements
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
    list_columns="""SELECT attname FROM pg_attribute
        JOIN pg_class c ON c.oid = attrelid JOIN pg_namespace n ON n.oid = relnamespace
        WHERE relname = $1 AND attnum > 0 AND NOT attisdropped
        AND (nspname = $2 OR ($2 = '' AND nspname = ANY (current_schemas(TRUE))))""",
    argument="$",
    has_schemas=True,
    literal=lambda text: "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'",
)

# asyncpg would send these options of libpq's to the server, which refuses them. One that demands
# protection, such as `channel_binding=require`, must not be dropped.
_HARMLESS_OPTION = re.compile(
    r"(connect_timeout|keepalives(_idle|_interval|_count)?|fallback_application_name"
    r"|load_balance_hosts|sslcompression|sslsni)=.*"
    r"|(channel_binding|gssencmode)=(disable|prefer)"
)

_LAYOUT_MISTAKES = (
    asyncpg.DataError,
    asyncpg.DuplicateColumnError,
    asyncpg.DuplicateTableError,
    asyncpg.InvalidSchemaNameError,
    asyncpg.PostgresSyntaxError,
    asyncpg.UndefinedObjectError,
)


class _Session:
    def __init__(
        self, connection: "asyncpg.pool.PoolConnectionProxy[asyncpg.Record]", worded: Callable[[str], str]
    ) -> None:
        self.connection = connection
        self._worded = worded

    async def run(self, statement: str, *arguments: object) -> Sequence[Any]:
        return await self.connection.fetch(self._worded(statement), *arguments)

    async def run_many(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        await self.connection.executemany(self._worded(statement), rows)


class Postgres:
    owner = ""

    def __init__(self, url: str, pool_size: int, timeout_secs: float, layout: Layout) -> None:
        check_url(url, "--postgres-db-url", "postgresql", "postgres")
        self.statements = Statements(DIALECT, layout)
        self._url = _without_harmless_options(url)
        self._pool_size = pool_size
        self._timeout_secs = timeout_secs
        self._pool: asyncpg.Pool[asyncpg.Record] | None = None

    def has_died(self, owner: str) -> bool:
        return False

    def outage(self, error: Exception) -> str | None:
        if isinstance(error, asyncpg.UndefinedObjectError):  # It names the URL's unknown option.
            return f"PostgreSQL: {error.args[0]:.200}, SQLSTATE {error.sqlstate}"
        if isinstance(error, asyncpg.PostgresError):
            return f"PostgreSQL: {type(error).__name__}, SQLSTATE {error.sqlstate}"
        if isinstance(error, OSError) and error.errno and error.errno > 0:
            return f"PostgreSQL: {os.strerror(error.errno)}"
        if isinstance(error, OSError | asyncpg.InterfaceError | asyncpg.InternalClientError):
            return f"PostgreSQL: {type(error).__name__}"
        return None

    async def open(self, migrate: Work[None]) -> None:
        async def prepare(session: Session) -> None:
            try:
                await migrate(session)
            except _LAYOUT_MISTAKES as error:
                if self.statements.layout == Layout():
                    raise
                raise SetupError(f"PostgreSQL refuses what {FLAG} asks for: {error.args[0]}") from None

        if self._pool is None:
            self._pool = await asyncpg.create_pool(
                self._url, min_size=0, max_size=self._pool_size, timeout=self._timeout_secs, reset=_keep_as_is
            )
        try:
            await self._transact(prepare, statement_limit_secs=0)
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
            yield _Session(connection, self.statements.worded)
        except HerderError:
            raise
        except BaseException:
            # An orderly rollback or release would wait for a server that may be hanging.
            with contextlib.suppress(asyncpg.InterfaceError):
                connection.terminate()
            raise
        finally:
            await self._pool.release(connection)


def _without_harmless_options(url: str) -> str:
    address, mark, query = url.partition("?")
    return (
        address + mark + "&".join(each for each in query.split("&") if not _HARMLESS_OPTION.fullmatch(each))
    )


async def _keep_as_is(connection: object) -> None:
    """No session state outlives a transaction, so the pool's round trip to reset it is saved."""
