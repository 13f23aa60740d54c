"""History in this process's memory, bounded in responses and in conversation items."""

import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from herder.core.errors import InvalidRequest
from herder.store.backend import Draft, Key, no_conversation, no_parent, repeated_item
from herder.store.records import Conversation, Item, Page, State, StoredResponse, Turn


@dataclass(slots=True)
class _Response:
    draft: Draft
    body: bytes
    created_at: float
    lease_until: float | None
    children: int = 0
    output: Sequence[Item] = ()
    events: Sequence[bytes] = ()

    @property
    def state(self) -> State:
        return State.of(None if self.lease_until is None else self.lease_until - time.monotonic())


@dataclass(slots=True)
class _Conversation:
    body: bytes
    context: Mapping[str, str]
    written_at: float = 0
    items: dict[str, Item] = field(default_factory=dict)


class MemoryBackend:
    """Past a bound, what has been idle longest goes first, so a chain that is in use stays whole."""

    def __init__(self, max_responses: int, max_items: int) -> None:
        self._max_responses = max_responses
        self._max_items = max_items
        self._responses: dict[Key, _Response] = {}
        self._leaves: OrderedDict[Key, _Response] = OrderedDict()
        """The responses that none continues, in the order in which they go."""
        self._conversations: OrderedDict[Key, _Conversation] = OrderedDict()
        self._item_count = 0
        self._copies: dict[Key, dict[str, Item]] = {}
        """For each item id, the item as each response or conversation holds it."""

    def outage(self, error: Exception) -> None:
        return None

    async def open(self) -> None:
        pass

    async def close(self) -> None:
        pass

    async def create_response(self, key: Key, draft: Draft, lease_secs: float) -> None:
        if draft.parent_id is not None:
            parent_key = Key(key.tenant, draft.parent_id)
            if (parent := self._responses.get(parent_key)) is None:
                raise no_parent(draft.parent_id)
            parent.children += 1
            self._leaves.pop(parent_key, None)
        now = time.monotonic()
        self._responses[key] = self._leaves[key] = _Response(draft, draft.body, now, now + lease_secs)
        self._index(key, draft.input)
        while len(self._responses) > self._max_responses and (evicted := self._evictable()):
            self._drop_response(evicted, idle=True)

    async def renew(self, keys: Sequence[Key], lease_secs: float) -> None:
        for key in keys:
            if (response := self._responses.get(key)) and response.lease_until is not None:
                response.lease_until = time.monotonic() + lease_secs

    async def finish_response(
        self, key: Key, body: bytes, output: Sequence[Item], events: Sequence[bytes]
    ) -> bool:
        response = self._responses.get(key)
        if response is None or response.lease_until is None:
            return False
        response.body, response.output, response.events = body, list(output), list(events)
        response.lease_until = None
        self._index(key, output)
        return True

    async def get_response(self, key: Key) -> StoredResponse | None:
        if (response := self._responses.get(key)) is None:
            return None
        return StoredResponse(
            id=key.id,
            parent_id=response.draft.parent_id,
            state=response.state,
            body=response.body,
            input=list(response.draft.input),
            output=list(response.output),
            context=response.draft.context,
        )

    async def get_state(self, key: Key) -> State | None:
        return response.state if (response := self._responses.get(key)) else None

    async def get_events(self, key: Key) -> Sequence[bytes] | None:
        return list(response.events) if (response := self._responses.get(key)) else None

    async def delete_response(self, key: Key) -> bool:
        if found := key in self._responses:
            self._drop_response(key, idle=False)
        return found

    async def chain(self, key: Key) -> Sequence[Turn]:
        turns = []
        id: str | None = key.id
        while id is not None and (response := self._responses.get(Key(key.tenant, id))):
            turns.append(
                Turn(id, response.draft.parent_id, list(response.draft.input), list(response.output))
            )
            id = response.draft.parent_id
        return turns[::-1]

    async def find_items(self, tenant: str, ids: Sequence[str]) -> dict[str, Item]:
        return {
            id: next(iter(copies.values())) for id in ids if (copies := self._copies.get(Key(tenant, id)))
        }

    async def create_conversation(
        self, key: Key, body: bytes, items: Sequence[Item], context: Mapping[str, str]
    ) -> None:
        self._check_room(len(items))
        self._conversations[key] = _Conversation(body, context)
        await self.append_items(key, items, context)

    async def get_conversation(self, key: Key) -> Conversation:
        conversation = self._conversation(key)
        return Conversation(key.id, conversation.body, conversation.context)

    async def update_conversation(self, key: Key, body: bytes) -> None:
        self._written(key).body = body

    async def delete_conversation(self, key: Key) -> None:
        self._drop_conversation(key)

    async def append_items(self, key: Key, items: Sequence[Item], context: Mapping[str, str]) -> None:
        held = self._conversation(key).items
        for item in items:
            if item.id in held:
                raise repeated_item(item.id)
        self._check_room(len(held) + len(items))
        self._written(key).items.update((item.id, item) for item in items)
        self._index(key, items)
        self._item_count += len(items)
        while max(self._item_count, len(self._conversations)) > self._max_items:
            self._drop_conversation(next(iter(self._conversations)))

    async def list_items(self, key: Key, after: str | None, limit: int | None, descending: bool) -> Page:
        items = list(self._conversation(key).items.values())
        return Page.of(items, after=after, limit=limit, descending=descending)

    async def get_item(self, key: Key, item_id: str) -> Item | None:
        return self._conversation(key).items.get(item_id)

    async def delete_item(self, key: Key, item_id: str) -> bool:
        if item := self._conversation(key).items.pop(item_id, None):
            self._unindex(key, [item])
            self._item_count -= 1
        return item is not None

    async def sweep(self, age_secs: float, batch: int) -> bool:
        cutoff = time.monotonic() - age_secs
        for _ in range(batch):
            leaf = next(_ended(self._leaves), None)
            conversation = next(iter(self._conversations.values()), None)
            if leaf and self._responses[leaf].created_at < cutoff:
                self._drop_response(leaf, idle=True)
            elif conversation and conversation.written_at < cutoff:
                self._drop_conversation(next(iter(self._conversations)))
            else:
                return False
        return True

    def _conversation(self, key: Key) -> _Conversation:
        if (conversation := self._conversations.get(key)) is None:
            raise no_conversation(key.id)
        return conversation

    def _written(self, key: Key) -> _Conversation:
        conversation = self._conversation(key)
        conversation.written_at = time.monotonic()
        self._conversations.move_to_end(key)
        return conversation

    def _check_room(self, count: int) -> None:
        if count > self._max_items:
            limit = f"{self._max_items} items (--history-memory-max-items)"
            raise InvalidRequest(f"A conversation on this gateway holds at most {limit}", param="items")

    def _evictable(self) -> Key | None:
        """If every chain is in use, one loses its start. Running responses are bounded by admission."""
        return next(_ended(self._leaves), None) or next(_ended(self._responses), None)

    def _drop_response(self, key: Key, *, idle: bool) -> None:
        """The parent of an idle response is older still, and so is the next to go."""
        response = self._responses.pop(key)
        self._leaves.pop(key, None)
        self._unindex(key, [*response.draft.input, *response.output])
        parent_key = Key(key.tenant, response.draft.parent_id or "")
        if parent := self._responses.get(parent_key):
            parent.children -= 1
            if not parent.children:
                self._leaves[parent_key] = parent
                self._leaves.move_to_end(parent_key, last=not idle)

    def _drop_conversation(self, key: Key) -> None:
        items = self._conversation(key).items
        del self._conversations[key]
        self._unindex(key, items.values())
        self._item_count -= len(items)

    def _index(self, holder: Key, items: Iterable[Item]) -> None:
        for item in items:
            self._copies.setdefault(Key(holder.tenant, item.id), {})[holder.id] = item

    def _unindex(self, holder: Key, items: Iterable[Item]) -> None:
        for key in {Key(holder.tenant, item.id) for item in items}:
            del self._copies[key][holder.id]
            if not self._copies[key]:
                del self._copies[key]


def _ended(responses: Mapping[Key, _Response]) -> Iterator[Key]:
    return (key for key, response in responses.items() if response.state is not State.RUNNING)
