import asyncio
import time

import pytest

from herder.core.errors import InvalidRequest, NotFound
from tests.server.rig import eventually
from tests.store.samples import CALL, items, kept, on, save, save_chain

GAP = 0.05


async def sweep_all(store, age_secs):
    for _ in range(100):
        if not await store.database.sweep(age_secs, 100):
            return
    pytest.fail("the sweep does not end")


async def test_old_records_go_unless_they_are_still_in_use(open_store):
    store = await open_store()
    for attempt in range(8):  # A busy machine needs a wider gap between old and new.
        gap = 0.2 * 2**attempt
        a, b, c, branch, idle, running, active = (f"{name}{attempt}" for name in "abcdefg")
        await save_chain(store, a, b)
        await save(store, branch, a)
        await store.create_response(CALL, running, b"1", [])
        for id in (idle, active):
            await store.create_conversation(CALL, id, b"1", items(f"{id}-item"))
        await asyncio.sleep(1.2 * gap)
        started = time.monotonic()
        await save(store, c, b)
        await store.append_items(CALL, active, items("new"))
        await sweep_all(store, gap)
        if time.monotonic() - started < 0.9 * gap:
            break

    assert await kept(store, a, b, c, branch, running) == [a, b, c, running]
    assert len(await store.chain(CALL, c)) == 3
    assert len((await store.list_items(CALL, active)).items) == 2
    assert await store.find_items(CALL, [f"{branch}-in", f"{branch}-out", f"{idle}-item"]) == {}
    with pytest.raises(NotFound):
        await store.get_conversation(CALL, idle)


async def test_a_sweep_is_bounded_and_leaves_every_chain_whole(store):
    ids = [f"r{n}" for n in range(25)]
    await save_chain(store, *ids)
    await asyncio.sleep(GAP)

    assert await store.database.sweep(0, 10)
    assert await kept(store, *ids) == ids[:15]
    await sweep_all(store, 0)
    assert await kept(store, *ids) == []


async def test_a_response_whose_child_was_deleted_expires(open_store):
    store = await open_store()
    await save_chain(store, "a", "b")
    await store.delete_response(CALL, "b")
    await asyncio.sleep(GAP)

    await sweep_all(store, 0)
    assert await kept(store, "a") == []


async def test_the_store_sweeps_by_itself(open_store):
    store = await open_store(retention_secs=0.1)
    await save(store, "r")

    async def swept():
        return not await kept(store, "r")

    await eventually(swept)


@on("redis")
async def test_a_sweep_leaves_no_key_behind(store, redis_server):
    await save_chain(store, "a", "b")
    await store.create_conversation(CALL, "c", b"1", items("x"))
    await asyncio.sleep(GAP)

    await sweep_all(store, 0)
    with redis_server.client() as client:
        assert client.keys() == [b"herder:schema"]


@on("redis")
async def test_a_half_evicted_conversation_is_gone_not_shorter(store, redis_server):
    await store.create_conversation(CALL, "c", b"1", items("x"))
    with redis_server.client() as client:
        assert client.delete("herder:order:acme:c") == 1

    with pytest.raises(NotFound):
        await store.list_items(CALL, "c")


@on("memory")
async def test_memory_drops_idle_responses_before_a_chain_in_use(open_store):
    store = await open_store(history_memory_max_responses=5)
    await store.create_response(CALL, "running", b"1", [])
    await save(store, "a")
    await save_chain(store, "idle1", "idle2")
    for parent, id in ("ab", "bc", "cd"):
        await save(store, id, parent)
    assert await kept(store, "running", "idle1", "idle2", *"abcd") == ["running", *"abcd"]

    await save(store, "e", "d")
    with pytest.raises(NotFound, match="'a' was deleted or has expired"):
        await store.chain(CALL, "e")


@on("memory")
async def test_memory_drops_whole_conversations(open_store):
    store = await open_store(history_memory_max_items=4)
    await store.create_conversation(CALL, "active", b"1", items("a"))
    await store.create_conversation(CALL, "idle", b"1", items("x", "y"))
    await store.append_items(CALL, "active", items("b", "c"))

    with pytest.raises(NotFound):
        await store.list_items(CALL, "idle")
    with pytest.raises(InvalidRequest, match="at most 4 items"):
        await store.append_items(CALL, "active", items("d", "e"))
    assert (await store.list_items(CALL, "active")).items == items("a", "b", "c")
