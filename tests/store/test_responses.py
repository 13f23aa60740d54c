import asyncio
import random
import sqlite3
import tracemalloc
from contextlib import closing

import pytest

from herder.core.call import Call
from herder.core.errors import NotFound
from herder.store.records import Item, State, StoredResponse, Turn
from tests.server.rig import eventually
from tests.store.samples import CALL, LASTING, items, kept, on, save, save_chain


async def state_is(store, id, state):
    return (await store.get_response(CALL, id)).state is await store.get_state(CALL, id) is state


async def test_a_response_runs_and_then_finishes_once(store):
    call = Call(id="request", tenant="acme", storage_context={"user": "ann"})
    same = {"id": "r", "parent_id": None, "input": items("a", "b"), "context": {"user": "ann"}}

    await store.create_response(call, "r", b"1", items("a", "b"))
    assert await store.get_response(CALL, "r") == StoredResponse(
        state=State.RUNNING, body=b"1", output=[], **same
    )
    assert await store.get_events(CALL, "r") == []
    assert await store.get_state(CALL, "r") is State.RUNNING

    assert await store.finish_response(call, "r", b"2", items("c"), events=[b"one\n\n", b"", b"\0"])
    assert not await store.finish_response(call, "r", b"3", items("d"))
    assert await store.get_state(CALL, "r") is State.FINISHED
    store.abandon_response(call, "r")
    finished = StoredResponse(state=State.FINISHED, body=b"2", output=items("c"), **same)
    assert await store.get_response(CALL, "r") == finished
    assert await store.get_events(CALL, "r") == [b"one\n\n", b"", b"\0"]
    assert await store.find_items(CALL, ["d"]) == {}


async def test_a_deleted_response_is_gone_with_its_items_and_does_not_come_back(store):
    await store.create_response(CALL, "r", b"1", items("a"))
    await store.delete_response(CALL, "r")

    assert not await store.finish_response(CALL, "r", b"2", items("b"))
    assert await store.find_items(CALL, ["a", "b"]) == {}
    for operation in (store.get_response, store.get_events, store.delete_response, store.chain):
        with pytest.raises(NotFound, match="'r' not found"):
            await operation(CALL, "r")


async def test_a_chain_holds_its_own_branch_oldest_first(store):
    await save_chain(store, "z", "a", "m")
    await save(store, "branch", "z")

    assert await store.chain(CALL, "m") == [
        Turn(id, parent, items(f"{id}-in"), items(f"{id}-out"))
        for id, parent in [("z", None), ("a", "z"), ("m", "a")]
    ]
    assert [turn.id for turn in await store.chain(CALL, "branch")] == ["z", "branch"]
    assert (await store.get_response(CALL, "branch")).parent_id == "z"


async def test_a_chain_that_lost_an_ancestor_fails_and_names_it(store):
    await save_chain(store, "a", "b", "c", "d")
    await store.delete_response(CALL, "b")

    with pytest.raises(NotFound, match="'d' is incomplete: 'b' was deleted") as broken:
        await store.chain(CALL, "d")
    with pytest.raises(NotFound) as orphan:
        await save(store, "e", "b")

    assert broken.value.code == orphan.value.code == "previous_response_not_found"
    assert await kept(store, *"abcde") == ["a", "c", "d"]


async def test_an_item_is_found_while_anything_holds_it(store):
    await store.create_response(CALL, "first", b"1", items("shared", "shared", "input"))
    await store.finish_response(CALL, "first", b"1", items("output", "shared"))
    await store.create_response(CALL, "second", b"1", items("shared"))
    await store.create_conversation(CALL, "c", b"1", items("listed", "unasked", "too"))
    wanted = ["input", "output", "shared", "listed", "too"]

    assert await store.find_items(CALL, [*wanted, "unknown"]) == {item.id: item for item in items(*wanted)}
    await store.delete_response(CALL, "first")
    await store.delete_item(CALL, "c", "listed")
    assert set(await store.find_items(CALL, wanted)) == {"shared", "too"}
    await store.delete_conversation(CALL, "c")
    assert set(await store.find_items(CALL, wanted)) == {"shared"}


async def test_large_bodies_and_many_items_survive(store):
    body, many = random.Random(0).randbytes(3 * 2**20), items(*map(str, range(10_000)))

    await store.create_response(CALL, "r", body, many)
    await store.create_conversation(CALL, "c", body, many)

    stored = await store.get_response(CALL, "r")
    assert (stored.body, stored.input) == (body, many)
    assert (await store.list_items(CALL, "c")).items == many


async def test_a_refused_write_does_not_disturb_those_beside_it(store):
    await store.create_conversation(CALL, "c", b"1", items("taken"))
    writes = []
    for n in range(40):
        writes += [
            save(store, f"r{n}"),
            save(store, f"x{n}", "nowhere"),
            store.append_items(CALL, "c", items("taken")),
        ]

    results = await asyncio.gather(*writes, return_exceptions=True)

    assert [getattr(result, "status", None) for result in results] == [None, 404, 400] * 40
    assert len(await kept(store, *(f"{kind}{n}" for n in range(40) for kind in "rx"))) == 40


async def test_finishing_outlives_a_cancelled_caller(store):
    await store.create_response(CALL, "r", b"1", [])
    caller = asyncio.create_task(store.finish_response(CALL, "r", b"2", []))
    await asyncio.sleep(0)
    caller.cancel()

    await eventually(lambda: state_is(store, "r", State.FINISHED))


async def test_an_abandoned_response_is_orphaned(store):
    await store.create_response(CALL, "r", b"1", [])
    store.abandon_response(CALL, "r")

    await eventually(lambda: state_is(store, "r", State.ORPHANED))


async def test_a_response_runs_only_while_its_lease_is_renewed(open_store, monkeypatch):
    store = await open_store(lease_secs=0.2)
    await store.create_response(CALL, "r", b"1", [])

    with monkeypatch.context() as patch:
        patch.setattr(store.database, "renew", lambda *_: asyncio.sleep(0))
        await eventually(lambda: state_is(store, "r", State.ORPHANED))
    await eventually(lambda: state_is(store, "r", State.RUNNING))


@on(*LASTING)
async def test_a_gateway_orphans_only_its_own_responses(open_store):
    staying, leaving = await open_store(), await open_store()
    await staying.create_response(CALL, "stays", b"1", [])
    await leaving.create_response(CALL, "leaves", b"1", [])

    await leaving.close()
    newcomer = await open_store()

    assert await state_is(newcomer, "stays", State.RUNNING)
    assert await state_is(newcomer, "leaves", State.ORPHANED)


@pytest.fixture
def bytes_used(request, backend, storage):
    def in_sqlite():
        with closing(sqlite3.connect(storage["history_path"])) as db:
            return db.execute(
                "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"
            ).fetchone()[0]

    def in_postgres():
        server, url = request.getfixturevalue("postgres_server"), storage["postgres_db_url"]
        server.sql(url, "VACUUM FULL herder_responses")
        return int(server.sql(url, "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"))

    def in_redis():
        with request.getfixturevalue("redis_server").client() as client:
            return sum(client.memory_usage(key, samples=0) for key in client.scan_iter(count=1000))

    if backend == "memory":
        tracemalloc.start()
        request.addfinalizer(tracemalloc.stop)  # noqa: PT021
        return lambda: tracemalloc.get_traced_memory()[0]
    return {"sqlite": in_sqlite, "postgres": in_postgres, "redis": in_redis}[backend]


@pytest.mark.slow
async def test_a_chain_of_1000_turns_takes_linear_space(store, bytes_used):
    noise, sizes = random.Random(0), []
    for turn in range(1000):
        asked, answered = ([Item(f"{kind}{turn}", noise.randbytes(500))] for kind in "qa")
        await store.create_response(
            CALL, f"r{turn}", b"{}", asked, parent_id=f"r{turn - 1}" if turn else None
        )
        await store.finish_response(CALL, f"r{turn}", b"{}", answered)
        if turn in (0, 499, 999):
            sizes.append(bytes_used())

    first_half, second_half = sizes[1] - sizes[0], sizes[2] - sizes[1]
    assert 500 * 1000 < second_half < min(1.3 * first_half, 500 * 5000)
    assert [turn.output[0].id for turn in await store.chain(CALL, "r999")] == [f"a{n}" for n in range(1000)]
