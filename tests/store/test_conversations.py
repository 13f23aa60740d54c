import asyncio
import itertools

import pytest

from herder.core.call import Call
from herder.core.errors import InvalidRequest, NotFound
from herder.store.records import Conversation, Page
from tests.store.samples import CALL, items


async def test_a_conversation_is_made_changed_and_deleted(store):
    call = Call(id="request", tenant="acme", storage_context={"user": "ann"})
    await store.create_conversation(call, "c", b"1")
    assert await store.list_items(CALL, "c") == Page([], False)

    await store.update_conversation(CALL, "c", b"2")
    await store.append_items(CALL, "c", [])
    await store.append_items(CALL, "c", items("a"))
    assert await store.get_conversation(CALL, "c") == Conversation("c", b"2", {"user": "ann"})
    assert await store.get_item(CALL, "c", "a") == items("a")[0]

    await store.delete_conversation(CALL, "c")
    with pytest.raises(NotFound, match="Conversation with id 'c'"):
        await store.list_items(CALL, "c")


async def test_pages_follow_the_order_of_appending(store):
    await store.create_conversation(CALL, "c", b"1", items("z", "gone", "b"))
    await store.append_items(CALL, "c", items("y", "last"))
    for id in ("gone", "last"):
        await store.delete_item(CALL, "c", id)
    await store.append_items(CALL, "c", items("a", "gone"))

    for descending, limit in itertools.product((False, True), (1, 2, 5, 6, None)):
        ids = ["z", "b", "y", "a", "gone"][:: -1 if descending else 1]
        for start, after in enumerate([None, *ids]):
            page = await store.list_items(CALL, "c", after=after, limit=limit, descending=descending)
            assert page == Page(items(*ids[start:][:limit]), len(ids[start:]) > (limit or 99))


async def test_an_item_of_another_conversation_is_not_found(store):
    await store.create_conversation(CALL, "c", b"1", items("a"))
    await store.create_conversation(CALL, "other", b"1", items("b"))

    for operation in (store.get_item, store.delete_item):
        with pytest.raises(NotFound, match="Item with id 'b'"):
            await operation(CALL, "c", "b")
    with pytest.raises(NotFound, match="Item with id 'b'") as cursor:
        await store.list_items(CALL, "c", after="b")
    assert cursor.value.param == "after"


@pytest.mark.parametrize("ids", [("new", "a"), ("a", "new", "a")])
async def test_a_repeated_id_adds_nothing(store, ids):
    await store.create_conversation(CALL, "c", b"1", items("a"))

    with pytest.raises(InvalidRequest, match="already has an item with id 'a'"):
        await store.append_items(CALL, "c", items(*ids))

    assert (await store.list_items(CALL, "c")).items == items("a")


async def test_appends_from_several_gateways_do_not_interleave(open_store, backend):
    first = await open_store()
    stores = [first, first if backend == "memory" else await open_store()]
    await first.create_conversation(CALL, "c", b"1")
    groups = [items(f"{n}a", f"{n}b", f"{n}c") for n in range(40)]

    await asyncio.gather(*(stores[n % 2].append_items(CALL, "c", group) for n, group in enumerate(groups)))

    listed = (await first.list_items(CALL, "c")).items
    assert {tuple(listed[n : n + 3]) for n in range(0, len(listed), 3)} == set(map(tuple, groups))
    assert len(listed) == 120
