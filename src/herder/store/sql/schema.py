"""The tables. A released migration never changes: add another."""

from collections.abc import Mapping

from herder.core.errors import SetupError
from herder.store.backend import newer_schema
from herder.store.layout import COLUMNS, FLAG
from herder.store.sql.database import Session
from herder.store.sql.statements import VERSION_TABLE, Statements

_VERSION_1 = (
    "CREATE TABLE herder_schema (version INTEGER NOT NULL)",
    "INSERT INTO herder_schema VALUES (0)",
    # Small columns come first: SQLite walks through a row's large values to reach what follows them.
    """CREATE TABLE herder_responses (
        tenant TEXT NOT NULL,
        id TEXT NOT NULL,
        parent_id TEXT,
        children INTEGER NOT NULL DEFAULT 0,
        created_at DOUBLE PRECISION NOT NULL,
        owner TEXT NOT NULL,
        lease_until DOUBLE PRECISION,
        context TEXT NOT NULL,
        input {bytes} NOT NULL,
        output {bytes},
        body {bytes} NOT NULL,
        events {bytes},
        PRIMARY KEY (tenant, id)
    )""",
    "CREATE INDEX herder_responses_leaves ON herder_responses (created_at) WHERE children = 0",
    """CREATE TABLE herder_response_items (
        tenant TEXT NOT NULL,
        response_id TEXT NOT NULL,
        id TEXT NOT NULL,
        PRIMARY KEY (tenant, response_id, id),
        FOREIGN KEY (tenant, response_id) REFERENCES herder_responses (tenant, id) ON DELETE CASCADE
    ) {keys_only}""",
    "CREATE INDEX herder_response_items_by_id ON herder_response_items (id, tenant)",
    """CREATE TABLE herder_conversations (
        tenant TEXT NOT NULL,
        id TEXT NOT NULL,
        written_at DOUBLE PRECISION NOT NULL,
        appended BIGINT NOT NULL DEFAULT 0,
        context TEXT NOT NULL,
        body {bytes} NOT NULL,
        PRIMARY KEY (tenant, id)
    )""",
    "CREATE INDEX herder_conversations_by_age ON herder_conversations (written_at)",
    """CREATE TABLE herder_conversation_items (
        tenant TEXT NOT NULL,
        conversation_id TEXT NOT NULL,
        place BIGINT NOT NULL,
        id TEXT NOT NULL,
        context TEXT NOT NULL,
        item {bytes} NOT NULL,
        PRIMARY KEY (tenant, conversation_id, place),
        UNIQUE (id, tenant, conversation_id),
        FOREIGN KEY (tenant, conversation_id) REFERENCES herder_conversations (tenant, id) ON DELETE CASCADE
    )""",
)

MIGRATIONS: tuple[tuple[str, ...], ...] = (_VERSION_1,)


async def migrate(statements: Statements, session: Session) -> None:
    """Runs in one transaction, so a gateway that starts alongside finds all of it done or none."""
    await session.run("{take_turns}")
    found = await _columns(statements, session)
    version = 0
    if found[VERSION_TABLE]:
        [(version,)] = await session.run("SELECT version FROM herder_schema")
    elif taken := [statements.names[own] for own in COLUMNS if found[own]]:
        raise SetupError(
            f"the database has a table {taken[0]} that Herder did not make under this set of names; "
            f"Herder shares no table with SMG, so choose other names or another owner with {FLAG}"
        )
    if version > len(MIGRATIONS):
        raise newer_schema(version, len(MIGRATIONS))
    changes = [statement for migration in MIGRATIONS[version:] for statement in migration]
    if changes:
        changes.append(f"UPDATE herder_schema SET version = {len(MIGRATIONS)}")
    for own, table in statements.layout.tables.items():
        for name, column in table.extra.items():
            # A type or a value that the database will not take must stop the start, and not each write.
            await session.run(f"SELECT CAST(CAST($1 AS TEXT) AS {column.sql_type}) IS NULL", column.value)
            if name not in found[own] and (found[own] or changes):
                changes.append(f'ALTER TABLE {own} ADD COLUMN "{name}" {column.sql_type}')
    if changes and not statements.layout.migrates:
        script = "; ".join(" ".join(statements.worded(change).split()) for change in changes)
        raise SetupError(f"auto_migrate is false in {FLAG}; set it to true, or run: {script};")
    for change in changes:
        await session.run(change)
    _check_columns(statements, await _columns(statements, session) if changes else found)


async def _columns(statements: Statements, session: Session) -> dict[str, set[str]]:
    """What each of the layout's tables has in the database: none, if it is not there."""
    return {
        own: {column for (column,) in await session.run("{list_columns}", name, statements.owner)}
        for own, name in statements.names.items()
    }


def _check_columns(statements: Statements, found: Mapping[str, set[str]]) -> None:
    for own, table in statements.layout.tables.items():
        for name in (table.columns.get(column, column) for column in COLUMNS[own]):
            if name not in found[own]:
                raise SetupError(
                    f"the table {statements.names[own]} has no column {name}; Herder renames nothing that "
                    f"exists, so make the database and {FLAG} agree"
                )
