import json

import pytest

from herder.core.call import Call
from herder.core.errors import NotFound
from herder.store.records import Item
from tests.store.servers import backends

CALL = Call(id="request", tenant="acme")
LASTING = ("sqlite", "postgres", "redis")


def on(*names):
    return pytest.mark.parametrize("backend", backends(*names))


def items(*ids):
    return [Item(id, json.dumps({"text": f"of {id}"}).encode()) for id in ids]


async def save(store, id, parent_id=None, call=CALL):
    await store.create_response(call, id, b'"started"', items(f"{id}-in"), parent_id=parent_id)
    assert await store.finish_response(call, id, b'"done"', items(f"{id}-out"))


async def save_chain(store, *ids):
    for parent_id, id in zip((None, *ids), ids, strict=False):
        await save(store, id, parent_id)


async def kept(store, *ids):
    """Those of these responses that are still there."""
    found = []
    for id in ids:
        try:
            found.append((await store.get_response(CALL, id)).id)
        except NotFound:
            continue
    return found
