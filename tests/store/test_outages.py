import asyncio
import json
import logging
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from herder.core.errors import Unavailable
from herder.store.records import State
from tests.server.rig import eventually
from tests.store.samples import CALL, LASTING, items, kept, on, save
from tests.store.servers import PASSWORD


async def unavailable(operation):
    with pytest.raises(Unavailable) as outage:
        await asyncio.wait_for(operation, 60)
    assert (outage.value.status, outage.value.code) == (503, "storage_unavailable")
    assert "127.0.0.1" not in outage.value.message


async def until_available(store):
    async def answers():
        try:
            return await store.find_items(CALL, ["any"]) == {}
        except Unavailable:
            return False

    await eventually(answers, 120)


@pytest.mark.slow
@on(*LASTING)
async def test_what_was_finished_survives_kill_9(storage, backend, open_store):
    lease_secs = 3600 if backend == "sqlite" else 0.5  # SQLite need not wait for the lease.
    writer = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "tests.store.writer", json.dumps(storage), str(lease_secs)),
        cwd=Path(__file__).parents[2],
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        printed = b"".join([await writer.stdout.readline() for _ in range(200)])
    finally:
        writer.kill()
    ids = (printed + (await writer.communicate())[0]).decode().split("\n")[:-1]
    store = await open_store()

    assert len(ids) >= 200
    for id in ids:
        stored = await store.get_response(CALL, id)
        assert (stored.state, stored.output) == (State.FINISHED, items(f"{id}-out"))

    async def orphaned():
        return (await store.get_response(CALL, "unfinished")).state is State.ORPHANED

    await eventually(orphaned)


@on("postgres", "redis")
async def test_a_restart_of_the_server_loses_nothing(store, server, caplog):
    caplog.set_level(logging.INFO, "herder.store")
    await asyncio.gather(save(store, "a"), save(store, "b"), save(store, "c"))
    await store.create_response(CALL, "across", b"1", [])

    with server.stopped():
        for _ in range(3):
            await unavailable(store.get_response(CALL, "a"))
            await unavailable(save(store, "lost"))
    await until_available(store)

    assert await store.finish_response(CALL, "across", b"2", [])
    assert await kept(store, "a", "b", "c", "lost") == ["a", "b", "c"]
    assert 1 <= caplog.text.count("is unavailable") <= 3
    assert caplog.text.count("available again") == 1
    assert PASSWORD not in caplog.text


@on("postgres", "redis")
async def test_a_server_that_hangs_is_unavailable_and_then_recovers(open_store, server):
    store = await open_store(timeout_secs=1, postgres_pool_max=2, redis_pool_max=2)
    await until_available(store)

    with server.frozen():
        await asyncio.gather(*(unavailable(save(store, f"r{n}")) for n in range(5)))
        await unavailable(store.get_response(CALL, "r"))

    await until_available(store)


@on("postgres", "redis")
async def test_a_response_that_could_not_be_finished_is_orphaned(open_store, server):
    store = await open_store(lease_secs=0.5)
    await store.create_response(CALL, "r", b"1", [])

    with server.stopped():
        await unavailable(store.finish_response(CALL, "r", b"2", []))
    await until_available(store)

    async def orphaned():
        return (await store.get_response(CALL, "r")).state is State.ORPHANED

    await eventually(orphaned)


@on("postgres", "redis")
@pytest.mark.parametrize("trouble", ["stopped", "frozen"])
async def test_a_store_starts_without_its_server(open_store, server, trouble):
    with getattr(server, trouble)():
        store = await open_store(timeout_secs=1)
        await unavailable(save(store, "r"))

    await until_available(store)


@on("postgres", "redis")
async def test_a_wrong_password_is_logged_without_the_password(open_store, storage, caplog):
    store = await open_store(
        **{name: value.replace(PASSWORD, "wrong-secret") for name, value in storage.items()}
    )

    await unavailable(save(store, "r"))
    assert "InvalidPassword" in caplog.text or "Authentication" in caplog.text
    assert "wrong-secret" not in caplog.text


@on("sqlite")
async def test_a_file_that_cannot_be_made_is_tried_again(open_store, tmp_path, caplog):
    (tmp_path / "folder").touch()
    store = await open_store(history_path=str(tmp_path / "folder" / "history"))
    await unavailable(save(store, "r"))
    assert "--history-path" in caplog.text

    (tmp_path / "folder").unlink()
    await save(store, "r")


@on("sqlite")
async def test_a_file_that_is_no_database_is_left_alone(open_store, storage, caplog):
    file = Path(storage["history_path"])
    await asyncio.to_thread(file.write_text, "notes\n" * 100)

    await unavailable(save(await open_store(), "r"))
    assert "not a database" in caplog.text
    assert await asyncio.to_thread(file.read_text) == "notes\n" * 100


@on("sqlite")
async def test_a_locked_file_holds_up_writes_only(open_store, storage):
    await save(await open_store(), "before")
    store = await open_store(timeout_secs=0.5)
    await until_available(store)

    with closing(sqlite3.connect(storage["history_path"])) as other:
        other.execute("BEGIN IMMEDIATE")
        await unavailable(save(store, "r"))
        await until_available(store)


@on("postgres")
async def test_libpqs_harmless_options_are_passed_over(open_store, storage):
    options = "connect_timeout=10&application_name=a%26b&keepalives_idle=30&gssencmode=disable"
    store = await open_store(postgres_db_url=f"{storage['postgres_db_url']}?{options}&channel_binding=prefer")

    await save(store, "r")
    rows = await store.database.database.read(lambda db: db.run("SHOW application_name"))
    assert rows[0][0] == "a&b"


@on("postgres")
@pytest.mark.parametrize("option", ["channel_binding", "gssencmode", "misspelt"])
async def test_another_option_is_named_in_the_log(open_store, storage, caplog, option):
    store = await open_store(postgres_db_url=f"{storage['postgres_db_url']}?{option}=require")

    await unavailable(save(store, "r"))
    assert option in caplog.text
    assert PASSWORD not in caplog.text
