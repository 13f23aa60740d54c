"""The tables. A released migration never changes: add another."""

from herder.store.backend import newer_schema
from herder.store.sql.database import Session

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


async def migrate(session: Session) -> None:
    """Runs in one transaction, so a gateway that starts alongside finds all of it done or none."""
    await session.run("{take_turns}")
    version = 0
    if await session.run("{find_schema_table}"):
        [(version,)] = await session.run("SELECT version FROM herder_schema")
    if version > len(MIGRATIONS):
        raise newer_schema(version, len(MIGRATIONS))
    if version < len(MIGRATIONS):
        for migration in MIGRATIONS[version:]:
            for statement in migration:
                await session.run(statement)
        await session.run("UPDATE herder_schema SET version = $1", len(MIGRATIONS))
