import random

import pytest

from herder.core.call import Call
from herder.core.errors import NotFound
from tests.store.samples import CALL, items, save

ODD = [
    "a",
    "A",
    "a ",
    "a:b",
    "a%3Ab",
    "a\0b",
    "a\0",
    "'; --",
    '"\\',
    "$1 ?1 {now}",
    "*",
    "#",
    "é羊🐑",
    "\udc80",
]


@pytest.mark.parametrize("tenant", ["", "ACME"])
async def test_another_tenant_sees_and_changes_nothing(store, tenant):
    other = Call(id="request", tenant=tenant)
    await store.create_response(CALL, "r", b"1", items("a"))
    await store.create_conversation(CALL, "c", b"1", items("b"))
    before = await store.get_response(CALL, "r"), await store.get_conversation(CALL, "c")

    for attempt in (
        lambda: store.get_response(other, "r"),
        lambda: store.get_state(other, "r"),
        lambda: store.get_events(other, "r"),
        lambda: store.chain(other, "r"),
        lambda: store.delete_response(other, "r"),
        lambda: save(store, "child", "r", other),
        lambda: store.get_conversation(other, "c"),
        lambda: store.update_conversation(other, "c", b"2"),
        lambda: store.append_items(other, "c", items("x")),
        lambda: store.list_items(other, "c"),
        lambda: store.list_items(other, "c", after="b"),
        lambda: store.get_item(other, "c", "b"),
        lambda: store.delete_item(other, "c", "b"),
        lambda: store.delete_conversation(other, "c"),
    ):
        with pytest.raises(NotFound, match="with id '[rc]' not found"):  # noqa: RUF043
            await attempt()
    assert not await store.finish_response(other, "r", b"2", [])
    assert await store.find_items(other, ["a", "b"]) == {}

    assert (await store.get_response(CALL, "r"), await store.get_conversation(CALL, "c")) == before
    assert (await store.list_items(CALL, "c")).items == items("b")


async def test_tenant_and_id_never_run_together(store):
    keys = [("a", "b:c"), ("a:b", "c"), ("", "a:b:c"), ("a\0b", "c"), ("a", "b\0c"), ("a", "c"), ("b", "c")]
    for n, (tenant, id) in enumerate(keys):
        await store.create_response(Call(id="", tenant=tenant), id, b"%d" % n, [])

    bodies = [(await store.get_response(Call(id="", tenant=tenant), id)).body for tenant, id in keys]
    assert bodies == [b"%d" % n for n in range(len(keys))]


async def test_any_text_survives(store):
    long = random.Random(0).randbytes(5000).hex()
    ids = [*ODD, "", long, long + "x"]
    call = Call(id="request", tenant="".join(ids), storage_context={text: text for text in ODD})
    body = b'{"metadata":"\\u0000"}\0\xff'

    for parent, id in zip([None, *ODD], ODD, strict=False):
        await store.create_response(call, id, body, items(*ids), parent_id=parent)
    assert [turn.id for turn in await store.chain(call, ODD[-1])] == ODD
    stored = await store.get_response(call, "a\0b")
    assert (stored.body, stored.input, stored.context) == (body, items(*ids), call.storage_context)
    assert list((await store.find_items(call, [""])).values()) == items("")

    await store.create_conversation(call, long, body, items(*ids))
    assert [await store.get_item(call, long, id) for id in ids] == items(*ids)
    assert (await store.list_items(call, long, after="")).items == items(*ids[-2:])
    with pytest.raises(NotFound):
        await store.get_response(call, long)
