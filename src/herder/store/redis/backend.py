"""Each operation is one call of the script in `history.lua`, which also describes the keys."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.resources import files
from typing import Any

from herder.core.errors import SetupError
from herder.store import encoding
from herder.store.backend import Draft, Key, newer_schema, no_conversation, no_parent, repeated_item
from herder.store.encoding import name_of, names_of, pack_context, pack_items, response_id, unpack_items
from herder.store.layout import FLAG, Layout
from herder.store.records import Conversation, Item, Page, State, StoredResponse, Turn, missing
from herder.store.redis.client import outage_of, redis_client
from herder.store.redis.keys import Keys

NO_CONVERSATION, NO_ITEM = -1, -2

MIGRATIONS: tuple[str, ...] = ("",)
"""For each version, the Lua that leads to it from the one before. A released migration never changes."""

_STEP = """
local found = tonumber(redis.call('GET', 'herder:schema') or 0)
if found ~= ARGV[1] - 1 or ARGV[2] == 'keep' then return found end
do {migration} end
redis.call('SET', 'herder:schema', ARGV[1])
return found + 1
"""


class RedisBackend:
    def __init__(self, url: str, pool_size: int, timeout_secs: float, layout: Layout) -> None:
        self._keys = Keys(layout)
        self._migrates = layout.migrates
        self._redis = redis_client(url, "--redis-url", pool_size, timeout_secs)
        script = files(__package__).joinpath("history.lua").read_text()
        self._script = self._redis.register_script(self._keys.named(script))

    def outage(self, error: Exception) -> str | None:
        return outage_of(error)

    async def open(self) -> None:
        for version, migration in enumerate(MIGRATIONS, 1):
            step = self._redis.register_script(self._keys.named(_STEP.format(migration=migration)))
            found = await step(args=[version, "migrate" if self._migrates else "keep"])
            if 0 < found < version:
                raise SetupError(
                    f"the stored history has schema version {found} and needs {len(MIGRATIONS)}, "
                    f"but auto_migrate is false in {FLAG}"
                )
            if found > len(MIGRATIONS):
                raise newer_schema(found, len(MIGRATIONS))

    async def close(self) -> None:
        await self._redis.aclose()

    async def create_response(self, key: Key, draft: Draft, lease_secs: float) -> None:
        if not await self._call(
            *("create_response", _key(key), len(MIGRATIONS), name_of(draft.parent_id or ""), _ms(lease_secs)),
            *(pack_context(draft.context), pack_items(draft.input), draft.body, _names(draft.input)),
        ):
            raise no_parent(draft.parent_id or "")

    async def renew(self, keys: Sequence[Key], lease_secs: float) -> None:
        await self._call("renew", " ".join(map(_key, keys)), _ms(lease_secs))

    async def finish_response(
        self, key: Key, body: bytes, output: Sequence[Item], events: Sequence[bytes]
    ) -> bool:
        packs = pack_items(output), encoding.pack_events(events)
        return bool(await self._call("finish_response", _key(key), body, *packs, _names(output)))

    async def get_response(self, key: Key) -> StoredResponse | None:
        if not (fields := await self._call("get_response", _key(key))):
            return None
        lease_left, parent, context, input, output, body = fields
        return StoredResponse(
            id=key.id,
            parent_id=response_id(parent) or None,
            state=State.of(lease_left),
            body=body,
            input=unpack_items(input),
            output=unpack_items(output),
            context=encoding.unpack_context(context),
        )

    async def get_state(self, key: Key) -> State | None:
        fields = await self._call("get_state", _key(key))
        return State.of(fields[0]) if fields else None

    async def get_events(self, key: Key) -> Sequence[bytes] | None:
        pack = await self._call("get_events", _key(key))
        return None if pack is None else encoding.unpack_events(pack)

    async def delete_response(self, key: Key) -> bool:
        return bool(await self._call("delete_response", _key(key)))

    async def chain(self, key: Key) -> Sequence[Turn]:
        turns, id = [], key.id
        for parent, input, output in await self._call("chain", _key(key)):
            turns.append(Turn(id, response_id(parent) or None, unpack_items(input), unpack_items(output)))
            id = response_id(parent)
        return turns[::-1]

    async def find_items(self, tenant: str, ids: Sequence[str]) -> dict[str, Item]:
        packs = await self._call("find_items", name_of(tenant), " ".join(map(_item_name, ids)))
        return encoding.pick_items(packs, ids)

    async def create_conversation(
        self, key: Key, body: bytes, items: Sequence[Item], context: Mapping[str, str]
    ) -> None:
        saved = pack_context(context)
        await self._call("create_conversation", _key(key), len(MIGRATIONS), body, saved, *_pairs(items))

    async def get_conversation(self, key: Key) -> Conversation:
        body, context = await self._on_conversation("get_conversation", key)
        return Conversation(key.id, body, encoding.unpack_context(context))

    async def update_conversation(self, key: Key, body: bytes) -> None:
        await self._on_conversation("update_conversation", key, body)

    async def delete_conversation(self, key: Key) -> None:
        await self._on_conversation("delete_conversation", key)

    async def append_items(self, key: Key, items: Sequence[Item], context: Mapping[str, str]) -> None:
        repeated = await self._on_conversation("append_items", key, pack_context(context), *_pairs(items))
        if repeated is not None:
            raise repeated_item(items[repeated].id)

    async def list_items(self, key: Key, after: str | None, limit: int | None, descending: bool) -> Page:
        window = "" if limit is None else limit + 1, "desc" if descending else "asc"
        cursor = () if after is None else (_item_name(after),)
        packs = await self._on_conversation("list_items", key, *window, *cursor)
        if packs == NO_ITEM:
            raise missing("Item", after or "", param="after")
        return Page.first(unpack_items(*packs), limit)

    async def get_item(self, key: Key, item_id: str) -> Item | None:
        pack = await self._on_conversation("get_item", key, _item_name(item_id))
        return unpack_items(pack)[0] if pack else None

    async def delete_item(self, key: Key, item_id: str) -> bool:
        return bool(await self._on_conversation("delete_item", key, _item_name(item_id)))

    async def sweep(self, age_secs: float, batch: int) -> bool:
        return bool(await self._call("sweep", _ms(age_secs), batch))

    async def _call(self, operation: str, *arguments: str | bytes | int) -> Any:
        return await self._script(args=(operation, *arguments))

    async def _on_conversation(self, operation: str, key: Key, *arguments: str | bytes | int) -> Any:
        result = await self._call(operation, _key(key), *arguments)
        if result == NO_CONVERSATION:
            raise no_conversation(key.id)
        return result


def _key(key: Key) -> str:
    return ":".join(names_of(key))


def _item_name(id: str) -> str:
    """Lists of names are separated by spaces, so an empty id needs a name too."""
    return name_of(id) or "#"


def _names(items: Iterable[Item]) -> str:
    return " ".join(_item_name(item.id) for item in items)


def _pairs(items: Iterable[Item]) -> list[str | bytes]:
    return [part for item in items for part in (_item_name(item.id), pack_items([item]))]


def _ms(secs: float) -> int:
    return round(secs * 1000)
