"""Every operation on history as SQL."""

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Concatenate, ParamSpec, TypeVar

import msgspec

from herder.store import encoding
from herder.store.backend import Draft, Key, no_conversation, no_parent, repeated_item
from herder.store.encoding import name_of, names_of, pack_context, pack_items, response_id, unpack_items
from herder.store.records import Conversation, Item, Page, State, StoredResponse, Turn, missing
from herder.store.sql.database import Database, Session
from herder.store.sql.schema import migrate

P = ParamSpec("P")
T = TypeVar("T")
InSession = Callable[Concatenate["SqlBackend", Session, P], Coroutine[Any, Any, T]]
Method = Callable[Concatenate["SqlBackend", P], Coroutine[Any, Any, T]]

LAST_PLACE = 2**62
KEY = "tenant = $1 AND id = $2"
IN_CONVERSATION = "herder_conversation_items WHERE tenant = $1 AND conversation_id = $2"


def _reads(operation: InSession[P, T]) -> Method[P, T]:
    async def method(self: "SqlBackend", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self.database.read(lambda session: operation(self, session, *args, **kwargs))

    return method


def _writes(operation: InSession[P, T]) -> Method[P, T]:
    async def method(self: "SqlBackend", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self.database.write(lambda session: operation(self, session, *args, **kwargs))

    return method


class SqlBackend:
    def __init__(self, database: Database) -> None:
        self.database = database

    def outage(self, error: Exception) -> str | None:
        return self.database.outage(error)

    async def open(self) -> None:
        await self.database.open(partial(migrate, self.database.statements))

    async def close(self) -> None:
        await self.database.close()

    @_writes
    async def create_response(self, db: Session, key: Key, draft: Draft, lease_secs: float) -> None:
        tenant, id = names_of(key)
        parent = None
        if draft.parent_id is not None:
            parent = name_of(draft.parent_id)
            if not await _count_children(db, tenant, parent, 1):
                raise no_parent(draft.parent_id)
        await db.run(
            """INSERT INTO herder_responses
            (tenant, id, parent_id, created_at, owner, lease_until, context, input, body)
            VALUES ($1, $2, $3, {now}, $4, {now} + $5, $6, $7, $8)""",
            *(tenant, id, parent, self.database.owner, lease_secs),
            *(pack_context(draft.context), pack_items(draft.input), draft.body),
        )
        await _index(db, tenant, id, draft.input)

    @_writes
    async def renew(self, db: Session, keys: Sequence[Key], lease_secs: float) -> None:
        by_tenant: dict[str, list[str]] = {}
        for key in keys:
            by_tenant.setdefault(key.tenant, []).append(key.id)
        await db.run_many(
            """UPDATE herder_responses SET lease_until = {now} + $3
            WHERE tenant = $1 AND id IN (SELECT value FROM {each}($2)) AND lease_until IS NOT NULL""",
            [(name_of(tenant), _array(ids), lease_secs) for tenant, ids in by_tenant.items()],
        )

    @_writes
    async def finish_response(
        self, db: Session, key: Key, body: bytes, output: Sequence[Item], events: Sequence[bytes]
    ) -> bool:
        tenant, id = names_of(key)
        finished = await db.run(
            f"""UPDATE herder_responses SET lease_until = NULL, body = $3, output = $4, events = $5
            WHERE {KEY} AND lease_until IS NOT NULL RETURNING 1""",
            *(tenant, id, body, pack_items(output), encoding.pack_events(events)),
        )
        if finished:
            await _index(db, tenant, id, output)
        return bool(finished)

    async def _response(self, db: Session, key: Key, columns: str) -> tuple[State, Sequence[Any]] | None:
        select = f"SELECT owner, lease_until - {{now}}, {columns} FROM herder_responses WHERE {KEY}"
        rows = await db.run(select, *names_of(key))
        if died := bool(rows) and rows[0][1] is not None and self.database.has_died(rows[0][0]):
            rows = await db.run(select, *names_of(key))  # It may have finished this one first.
        if not rows:
            return None
        _, lease_left, *values = rows[0]
        return State.ORPHANED if died and lease_left is not None else State.of(lease_left), values

    @_reads
    async def get_state(self, db: Session, key: Key) -> State | None:
        found = await self._response(db, key, "1")
        return found[0] if found else None

    @_reads
    async def get_response(self, db: Session, key: Key) -> StoredResponse | None:
        if not (found := await self._response(db, key, "parent_id, context, input, output, body")):
            return None
        state, (parent, context, input, output, body) = found
        return StoredResponse(
            id=key.id,
            parent_id=parent and response_id(parent),
            state=state,
            body=body,
            input=unpack_items(input),
            output=unpack_items(output),
            context=encoding.unpack_context(context),
        )

    @_reads
    async def get_events(self, db: Session, key: Key) -> Sequence[bytes] | None:
        rows = await db.run(f"SELECT events FROM herder_responses WHERE {KEY}", *names_of(key))
        return encoding.unpack_events(rows[0][0]) if rows else None

    @_writes
    async def delete_response(self, db: Session, key: Key) -> bool:
        return await _delete_responses(db, KEY, *names_of(key)) > 0

    @_reads
    async def chain(self, db: Session, key: Key) -> Sequence[Turn]:
        # The depth has a name that no layout can give to a column.
        rows = await db.run(
            """WITH RECURSIVE line (id, "#") AS (
                SELECT CAST($2 AS TEXT), 0
                UNION ALL
                SELECT (SELECT parent_id FROM herder_responses r WHERE tenant = $1 AND r.id = line.id),
                    "#" + 1
                FROM line WHERE line.id IS NOT NULL
            )
            SELECT "#", r.id, parent_id, input, output FROM line CROSS JOIN herder_responses r
            WHERE tenant = $1 AND r.id = line.id""",
            *names_of(key),
        )
        return [
            Turn(response_id(id), parent and response_id(parent), unpack_items(input), unpack_items(output))
            for _, id, parent, input, output in sorted(rows, key=lambda row: -row[0])
        ]

    @_reads
    async def find_items(self, db: Session, tenant: str, ids: Sequence[str]) -> dict[str, Item]:
        rows = await db.run(
            """SELECT input, output FROM herder_responses WHERE tenant = $1 AND id IN (
                SELECT (SELECT response_id FROM herder_response_items i
                    WHERE i.tenant = $1 AND i.id = wanted.value LIMIT 1)
                FROM {each}($2) AS wanted
            )
            UNION ALL
            SELECT (SELECT item FROM herder_conversation_items i
                WHERE i.tenant = $1 AND i.id = wanted.value LIMIT 1), NULL
            FROM {each}($2) AS wanted""",
            *(name_of(tenant), _array(ids)),
        )
        return encoding.pick_items((pack for row in rows for pack in row), ids)

    @_writes
    async def create_conversation(
        self, db: Session, key: Key, body: bytes, items: Sequence[Item], context: Mapping[str, str]
    ) -> None:
        await db.run(
            """INSERT INTO herder_conversations (tenant, id, written_at, appended, context, body)
            VALUES ($1, $2, {now}, $3, $4, $5)""",
            *(*names_of(key), len(items), pack_context(context), body),
        )
        await _insert_items(db, key, 0, items, context)

    @_reads
    async def get_conversation(self, db: Session, key: Key) -> Conversation:
        context, body = await _conversation(
            db, key, f"SELECT context, body FROM herder_conversations WHERE {KEY}"
        )
        return Conversation(key.id, body, encoding.unpack_context(context))

    @_writes
    async def update_conversation(self, db: Session, key: Key, body: bytes) -> None:
        update = f"UPDATE herder_conversations SET written_at = {{now}}, body = $3 WHERE {KEY} RETURNING 1"
        await _conversation(db, key, update, body)

    @_writes
    async def delete_conversation(self, db: Session, key: Key) -> None:
        await _conversation(db, key, f"DELETE FROM herder_conversations WHERE {KEY} RETURNING 1")

    @_writes
    async def append_items(
        self, db: Session, key: Key, items: Sequence[Item], context: Mapping[str, str]
    ) -> None:
        # The update also locks the conversation against other writers.
        update = f"""UPDATE herder_conversations SET written_at = {{now}}, appended = appended + $3
            WHERE {KEY} RETURNING appended"""
        (end,) = await _conversation(db, key, update, len(items))
        if repeated := await db.run(
            f"SELECT item FROM {IN_CONVERSATION} AND id IN (SELECT value FROM {{each}}($3))",
            *(*names_of(key), _array(item.id for item in items)),
        ):
            raise repeated_item(unpack_items(repeated[0][0])[0].id)
        await _insert_items(db, key, end - len(items), items, context)

    @_reads
    async def list_items(
        self, db: Session, key: Key, after: str | None, limit: int | None, descending: bool
    ) -> Page:
        start, beyond, order = (LAST_PLACE, "<", "DESC") if descending else (-1, ">", "ASC")
        if after is not None:
            if not (found := await _item(db, key, f"SELECT place FROM {IN_CONVERSATION} AND id = $3", after)):
                raise missing("Item", after, param="after")
            start = found[0][0]
        rows = await db.run(
            f"SELECT item FROM {IN_CONVERSATION} AND place {beyond} $3 ORDER BY place {order} LIMIT $4",
            *(*names_of(key), start, LAST_PLACE if limit is None else limit + 1),
        )
        if not rows:
            await _require_conversation(db, key)
        return Page.first(unpack_items(*(pack for (pack,) in rows)), limit)

    @_reads
    async def get_item(self, db: Session, key: Key, item_id: str) -> Item | None:
        rows = await _item(db, key, f"SELECT item FROM {IN_CONVERSATION} AND id = $3", item_id)
        return unpack_items(rows[0][0])[0] if rows else None

    @_writes
    async def delete_item(self, db: Session, key: Key, item_id: str) -> bool:
        return bool(await _item(db, key, f"DELETE FROM {IN_CONVERSATION} AND id = $3 RETURNING 1", item_id))

    @_writes
    async def sweep(self, db: Session, age_secs: float, batch: int) -> bool:
        await db.run("{take_turns}")
        # Repeating the condition makes PostgreSQL test it again on a row that changed meanwhile.
        expired = "children = 0 AND created_at < {now} - $1 AND COALESCE(lease_until, 0) < {now}"
        leaves = f"(tenant, id) IN (SELECT tenant, id FROM herder_responses WHERE {expired} LIMIT $2)"
        while batch > 0 and (
            count := await _delete_responses(db, f"{leaves} AND {expired}", age_secs, batch)
        ):
            batch -= count
        idle = "herder_conversations WHERE written_at < {now} - $1"
        for tenant, id, size in await db.run(
            f"SELECT tenant, id, appended FROM {idle} LIMIT $2", age_secs, batch
        ):
            await db.run(f"DELETE FROM {idle} AND tenant = $2 AND id = $3", age_secs, tenant, id)
            if (batch := batch - size - 1) <= 0:
                break
        return batch <= 0


def _array(ids: Iterable[str]) -> str:
    """One argument for any number of ids, since each statement costs a round trip or a thread switch."""
    return msgspec.json.encode([name_of(id) for id in ids]).decode()


async def _index(db: Session, tenant: str, id: str, items: Sequence[Item]) -> None:
    if items:
        await db.run(
            """INSERT INTO herder_response_items (tenant, response_id, id)
            SELECT $1, $2, value FROM {each}($3) WHERE TRUE ON CONFLICT DO NOTHING""",
            *(tenant, id, _array(item.id for item in items)),
        )


def _count_children(db: Session, tenant: str, id: str, change: int) -> Awaitable[Sequence[Any]]:
    return db.run(
        f"UPDATE herder_responses SET children = children + $3 WHERE {KEY} RETURNING 1", tenant, id, change
    )


async def _delete_responses(db: Session, condition: str, *arguments: object) -> int:
    rows = await db.run(
        f"DELETE FROM herder_responses WHERE {condition} RETURNING tenant, parent_id", *arguments
    )
    for tenant, parent in rows:
        if parent is not None:
            await _count_children(db, tenant, parent, -1)
    return len(rows)


async def _conversation(db: Session, key: Key, statement: str, *arguments: object) -> Any:
    """The statement's one row."""
    if rows := await db.run(statement, *names_of(key), *arguments):
        return rows[0]
    raise no_conversation(key.id)


async def _require_conversation(db: Session, key: Key) -> None:
    await _conversation(db, key, f"SELECT 1 FROM herder_conversations WHERE {KEY}")


async def _item(db: Session, key: Key, statement: str, item_id: str) -> Sequence[Any]:
    if not (rows := await db.run(statement, *names_of(key), name_of(item_id))):
        await _require_conversation(db, key)
    return rows


async def _insert_items(
    db: Session, key: Key, start: int, items: Sequence[Item], context: Mapping[str, str]
) -> None:
    names, saved = names_of(key), pack_context(context)
    await db.run_many(
        """INSERT INTO herder_conversation_items (tenant, conversation_id, place, id, context, item)
        VALUES ($1, $2, $3, $4, $5, $6)""",
        [
            (*names, place, name_of(item.id), saved, pack_items([item]))
            for place, item in enumerate(items, start)
        ],
    )
