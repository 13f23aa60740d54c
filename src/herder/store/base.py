"""The gateway's view of stored history, whichever database holds it."""

from collections.abc import Awaitable, Callable, Sequence

from herder.core.call import Call
from herder.core.errors import InvalidRequest, NotFound
from herder.store.backend import Backend, Draft, Key, no_parent, repeated_item
from herder.store.link import Link
from herder.store.records import Conversation, Item, Page, State, StoredResponse, Turn, missing
from herder.store.upkeep import LEASE_SECS, Upkeep


class Store:
    """Every method sees only the records of `call.tenant`, and saves `call.storage_context` with new ones.

    An id that is unknown, or another tenant's, raises `NotFound`. A database that is down or hangs raises
    `Unavailable`. A write is durable once it returns.
    """

    def __init__(
        self,
        backend: Backend | None,
        *,
        timeout_secs: float,
        retention_secs: float,
        lease_secs: float = LEASE_SECS,
    ) -> None:
        self.enabled = backend is not None
        """If not, creating and finishing a response do nothing, and every other method says why it cannot."""
        self.screen: Callable[[Call, bytes], Awaitable[bytes]] | None = None
        """May replace each record on its way in."""
        self._link = Link(backend, timeout_secs)
        self._upkeep = Upkeep(self._link, lease_secs, retention_secs)

    async def start(self) -> None:
        """Raises `SetupError` if the database answers and cannot be used. One that is down is tried later."""
        if self.enabled:
            await self._link.start()
            self._upkeep.start()

    def stop_retrying(self) -> None:
        """Writes that are waiting out an outage fail, and later ones are tried once."""
        self._upkeep.retrying = False

    async def close(self) -> None:
        await self._upkeep.close()
        await self._link.close()

    async def create_response(
        self, call: Call, id: str, body: bytes, input: Sequence[Item], *, parent_id: str | None = None
    ) -> None:
        """Saves a running response with its own input only. It must then be finished or abandoned."""
        if self.enabled:
            body, input = await self._screened(call, body, input)
            key, draft = Key(call.tenant, id), Draft(parent_id, body, input, call.storage_context)
            await self._link.run(lambda db: db.create_response(key, draft, self._upkeep.lease_secs))
            self._upkeep.hold(key)

    async def finish_response(
        self,
        call: Call,
        id: str,
        body: bytes,
        output: Sequence[Item],
        *,
        events: Sequence[bytes] = (),
        retry: bool = False,
    ) -> bool:
        """Ends a response, once, and goes on if the caller is cancelled. False if it had ended or is gone.

        `events` are those of a background stream. If the write fails, the response is abandoned.
        With `retry`, it first waits out an outage as long as a lease.
        """
        if not self.enabled:
            return False
        key = Key(call.tenant, id)
        try:
            screened = await self._screened(call, body, output)
        except BaseException:
            self._upkeep.abandon(key)
            raise
        kept = events if screened == (body, output) else ()  # They hold what was replaced.

        async def finish(db: Backend) -> bool:
            return await db.finish_response(key, *screened, kept)

        async def finish_again(db: Backend) -> bool:
            if await finish(db):
                return True
            stored = await db.get_response(key)
            return stored is not None and stored.body == screened[0]

        return await self._upkeep.finish(key, finish, finish_again if retry else None)

    def abandon_response(self, call: Call, id: str) -> None:
        """Lets an unfinished response read as orphaned. It is safe to call on every exit."""
        self._upkeep.abandon(Key(call.tenant, id))

    async def get_response(self, call: Call, id: str) -> StoredResponse:
        if found := await self._link.run(lambda db: db.get_response(Key(call.tenant, id))):
            return found
        raise missing("Response", id)

    async def get_state(self, call: Call, id: str) -> State:
        """For polling: it reads none of the response's content."""
        if state := await self._link.run(lambda db: db.get_state(Key(call.tenant, id))):
            return state
        raise missing("Response", id)

    async def get_events(self, call: Call, id: str) -> Sequence[bytes]:
        """The events that the response was finished with."""
        events = await self._link.run(lambda db: db.get_events(Key(call.tenant, id)))
        if events is None:
            raise missing("Response", id)
        return events

    async def delete_response(self, call: Call, id: str) -> None:
        if not await self._link.run(lambda db: db.delete_response(Key(call.tenant, id))):
            raise missing("Response", id)

    async def chain(self, call: Call, id: str) -> Sequence[Turn]:
        """The response and all its ancestors, oldest first. A turn that has not finished has no output.

        Raises `NotFound`, worded for `previous_response_id`, if any of them is gone.
        """
        turns = await self._link.run(lambda db: db.chain(Key(call.tenant, id)))
        if not turns:
            raise no_parent(id)
        if (lost := turns[0].parent_id) is not None:
            message = f"The history of response {id!r} is incomplete: {lost!r} was deleted or has expired"
            raise NotFound(message, param="previous_response_id", code="previous_response_not_found")
        return turns

    async def find_items(self, call: Call, ids: Sequence[str]) -> dict[str, Item]:
        """Those of these items that some response or conversation holds, by id."""
        return await self._link.run(lambda db: db.find_items(call.tenant, ids)) if ids else {}

    async def create_conversation(self, call: Call, id: str, body: bytes, items: Sequence[Item] = ()) -> None:
        _check_distinct(items)
        body, items = await self._screened(call, body, items)
        key = Key(call.tenant, id)
        await self._link.run(lambda db: db.create_conversation(key, body, items, call.storage_context))

    async def get_conversation(self, call: Call, id: str) -> Conversation:
        return await self._link.run(lambda db: db.get_conversation(Key(call.tenant, id)))

    async def update_conversation(self, call: Call, id: str, body: bytes) -> None:
        body, _ = await self._screened(call, body, ())
        await self._link.run(lambda db: db.update_conversation(Key(call.tenant, id), body))

    async def delete_conversation(self, call: Call, id: str) -> None:
        await self._link.run(lambda db: db.delete_conversation(Key(call.tenant, id)))

    async def append_items(self, call: Call, id: str, items: Sequence[Item], *, retry: bool = False) -> None:
        """Adds all of them, side by side, or none. An id that the conversation has is an `InvalidRequest`.

        With `retry`, it waits out an outage as long as a lease. The last item's id must then be a new one.
        """
        _check_distinct(items)
        _, items = await self._screened(call, b"", items)
        key = Key(call.tenant, id)

        async def append(db: Backend) -> None:
            await db.append_items(key, items, call.storage_context)

        async def append_again(db: Backend) -> None:
            try:
                await append(db)
            except InvalidRequest:
                if not await db.get_item(key, items[-1].id):
                    raise

        await self._upkeep.write(append, append_again if retry else None)

    async def list_items(
        self,
        call: Call,
        id: str,
        *,
        after: str | None = None,
        limit: int | None = None,
        descending: bool = False,
    ) -> Page:
        return await self._link.run(lambda db: db.list_items(Key(call.tenant, id), after, limit, descending))

    async def get_item(self, call: Call, id: str, item_id: str) -> Item:
        if found := await self._link.run(lambda db: db.get_item(Key(call.tenant, id), item_id)):
            return found
        raise missing("Item", item_id)

    async def delete_item(self, call: Call, id: str, item_id: str) -> None:
        if not await self._link.run(lambda db: db.delete_item(Key(call.tenant, id), item_id)):
            raise missing("Item", item_id)

    async def _screened(self, call: Call, body: bytes, items: Sequence[Item]) -> tuple[bytes, Sequence[Item]]:
        if (screen := self.screen) is None:
            return body, items
        screened = [Item(item.id, await screen(call, item.body)) for item in items]
        return await screen(call, body), items if screened == list(items) else screened


def _check_distinct(items: Sequence[Item]) -> None:
    seen: set[str] = set()
    for item in items:
        if item.id in seen:
            raise repeated_item(item.id)
        seen.add(item.id)
