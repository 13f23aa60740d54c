"""Responses and items as JSON, on top of the store."""

import contextlib
from collections.abc import Sequence
from functools import partial

import msgspec

from herder.api.fields import invalid, quoted
from herder.api.responses.body import Order
from herder.api.responses.items import REFERENCE
from herder.api.responses.repeats import distinct
from herder.api.responses.shapes import Json
from herder.core.call import Call
from herder.core.errors import NotFound
from herder.pipeline.offload import MESSAGE_BYTES
from herder.server.inference_routes import PARSING_ADVANTAGE
from herder.server.services import Services
from herder.store.records import Item, State, Turn, missing

ITEM_BYTES = 16
"""Encoding an item takes about as long as tokenizing this much."""
ORPHANED = {
    "code": "server_error",
    "message": "The end of this response was not stored: its gateway stopped, or could not write it",
}


def stored_items(items: Sequence[Json]) -> list[Item]:
    return [Item(item["id"], msgspec.json.encode(item)) for item in items]


def is_running(response: Json) -> bool:
    return response["status"] in ("queued", "in_progress")


class History:
    """One call's view."""

    def __init__(self, services: Services, call: Call) -> None:
        self._store = services.store
        self._offload = services.offload
        self._call = call

    async def before(self, order: Order) -> list[Json]:
        """The items that precede the order's own. Those are made fit to follow them."""
        earlier: Sequence[Item] = ()
        if order.previous_response_id:
            earlier = await self._chain(order.previous_response_id)
        elif order.conversation_id:
            earlier = (await self._store.list_items(self._call, order.conversation_id)).items
        decoded = await self._decode(earlier)
        order.items = await self.resolve(order.items, "input", decoded)
        return decoded

    async def resolve(self, items: list[Json], param: str, earlier: Sequence[Json] = ()) -> list[Json]:
        """Looks up the references, and makes the items fit to follow `earlier`."""
        if wanted := list({item["id"] for item in items if item["type"] == REFERENCE}):
            found = await self._store.find_items(self._call, wanted)
            if lost := [id for id in wanted if id not in found]:
                raise missing("Item", min(lost), param=param)
            by_id = dict(zip(found, await self._decode(list(found.values())), strict=True))
            items = [by_id[item["id"]] if item["type"] == REFERENCE else item for item in items]
        return await self._offload.run(MESSAGE_BYTES * len(items), partial(distinct, items, earlier))

    async def start(self, order: Order, response: Json) -> None:
        body = msgspec.json.encode(response | {"status": "in_progress"})
        items = await self._offload.run(ITEM_BYTES * len(order.items), partial(stored_items, order.items))
        await self._store.create_response(
            self._call, response["id"], body, items, parent_id=order.previous_response_id
        )

    async def finish(self, response: Json, events: Sequence[bytes] = (), *, retry: bool = False) -> bool:
        """False if it had ended already, or was deleted."""
        body, output = msgspec.json.encode(response | {"output": []}), stored_items(response["output"])
        return await self._store.finish_response(
            self._call, response["id"], body, output, events=events, retry=retry
        )

    async def response(self, id: str) -> Json:
        stored = await self._store.get_response(self._call, id)
        response: Json = msgspec.json.decode(stored.body)
        response["output"] = [msgspec.Raw(item.body) for item in stored.output]
        if stored.state is State.ORPHANED:
            response |= {"status": "failed", "error": ORPHANED}
        return response

    async def _chain(self, id: str) -> list[Item]:
        turns = await self._store.chain(self._call, id)
        if not turns[-1].output:
            last = await self._store.get_response(self._call, id)
            if last.state is State.RUNNING:
                raise invalid("previous_response_id", f"the response {quoted(id)} has not finished yet")
            if last.output:
                return await self._chain(id)
        chained = [item for turn in turns for items in (turn.input, turn.output) for item in items]
        return [*await self._conversation_before(turns[0]), *chained]

    async def _conversation_before(self, turn: Turn) -> Sequence[Item]:
        """Only a chain's first turn can be in a conversation, whose items it does not store."""
        if not (conversation := (await self.response(turn.id)).get("conversation")):
            return ()
        own = {item.id for item in (*turn.input, *turn.output)}
        with contextlib.suppress(NotFound):
            items = (await self._store.list_items(self._call, conversation["id"])).items
            for place, item in enumerate(items):
                if item.id in own:
                    return items[:place]
        raise invalid(
            "previous_response_id",
            f"the response {quoted(turn.id)} was made in the conversation {quoted(conversation['id'])}, "
            "which is gone or does not hold that turn",
        )

    async def _decode(self, items: Sequence[Item]) -> list[Json]:
        text = b"[%b]" % b",".join(item.body for item in items)
        decoded: list[Json] = await self._offload.run(
            len(text) // PARSING_ADVANTAGE, partial(msgspec.json.decode, text)
        )
        return decoded
