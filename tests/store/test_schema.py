import asyncio
import sqlite3
from contextlib import closing
from importlib import import_module
from pathlib import Path

import pytest

from herder.core.errors import SetupError, Unavailable
from herder.store import link
from herder.store.records import Conversation, State
from tests.store.samples import CALL, LASTING, items, kept, on, save
from tests.store.servers import PATIENCE

VERSION_1 = Path(__file__).with_name("version_1.sql").read_text()


@pytest.fixture(autouse=True)
def patient_start(monkeypatch):
    monkeypatch.setattr(link, "START_WAIT_SECS", PATIENCE)


@pytest.fixture
def next_release(backend, monkeypatch):
    """Adds a migration that fails if it is run twice."""
    if backend == "redis":
        module, migration = "redis.backend", "assert(redis.call('INCR', 'herder:later') == 1)"
    else:
        module, migration = "sql.schema", ("ALTER TABLE herder_responses ADD COLUMN later TEXT",)
    schema = import_module(f"herder.store.{module}")
    present = schema.MIGRATIONS
    return lambda on: monkeypatch.setattr(schema, "MIGRATIONS", (*present, migration) if on else present)


@on(*LASTING)
async def test_gateways_that_start_at_once_make_and_migrate_the_schema_once(open_store, next_release, caplog):
    for n, store in enumerate(await asyncio.gather(*(open_store() for _ in range(4)))):
        await save(store, f"r{n}")

    next_release(True)
    for store in await asyncio.gather(*(open_store() for _ in range(4))):
        assert len(await kept(store, "r0", "r1", "r2", "r3")) == 4
    assert "unavailable" not in caplog.text


@on(*LASTING)
async def test_a_newer_schema_is_refused(open_store, next_release, monkeypatch, caplog):
    next_release(True)
    await open_store()
    next_release(False)

    with pytest.raises(
        SetupError, match=r"schema version \d+, and this Herder knows only up to \d+; upgrade"
    ):
        await open_store()

    monkeypatch.setattr(link, "START_WAIT_SECS", 0)
    too_slow_to_tell_at_the_start = await open_store()
    with pytest.raises(Unavailable):
        await save(too_slow_to_tell_at_the_start, "r")
    assert "upgrade Herder" in caplog.text


@on("sqlite")
async def test_a_database_of_version_1_opens(open_store, storage):
    with closing(sqlite3.connect(storage["history_path"])) as db:
        db.executescript(VERSION_1)
    store = await open_store()

    await save(store, "resp_3", "resp_2")
    assert [turn.input for turn in await store.chain(CALL, "resp_3")] == [
        items("msg:1 é"),
        items("resp_2-in"),
        items("resp_3-in"),
    ]
    first = await store.get_response(CALL, "resp_1")
    assert (first.state, first.body, first.context) == (State.FINISHED, b'"done"', {"user": "ann"})
    assert await store.get_events(CALL, "resp_1") == [b"one", b"two"]
    assert (await store.get_response(CALL, "resp_cut")).state is State.ORPHANED
    assert len(await store.find_items(CALL, ["msg:1 é", "resp_2-out", "b"])) == 3

    await store.append_items(CALL, "conv_1", items("c"))
    assert await store.get_conversation(CALL, "conv_1") == Conversation("conv_1", b"{}", {"user": "ann"})
    assert (await store.list_items(CALL, "conv_1")).items == items("a", "b", "c")
