"""The end of a background response, while the database is in trouble."""

import asyncio
from functools import partial

import pytest

from herder.store import backends
from herder.store.memory import MemoryBackend
from tests.api.responses.legality import check_stream, parse_stream
from tests.server.responses.agent import RESPONSES, create, start, text_of
from tests.server.rig import eventually, open_rig
from tests.store.samples import on
from tests.store.servers import PATIENCE

pytestmark = pytest.mark.slow


@pytest.fixture
def lease(monkeypatch):
    return lambda secs: monkeypatch.setattr(backends, "Store", partial(backends.Store, lease_secs=secs))


async def streamed_end(client, id):
    return check_stream(parse_stream((await client.get(f"{RESPONSES}/{id}?stream=true")).raw))


async def hang(*arguments):
    raise TimeoutError


@on("postgres", "redis")
@pytest.mark.parametrize("in_conversation", [False, True])
async def test_it_outlasts_a_restart(rig, request, backend, storage, caplog, lease, in_conversation):
    lease(PATIENCE)
    worker, client = await start(rig, **storage)
    conversation = (await client.post("/v1/conversations", {})).data["id"] if in_conversation else None
    hold = worker.hold(after=1)
    id = (await create(client, background=True, conversation=conversation))["id"]
    await worker.called(sent=1)

    with request.getfixturevalue(f"{backend}_server").stopped():
        hold.release()
        await worker.idle()
        await eventually(lambda: "is unavailable" in caplog.text)
        assert (await client.get(f"{RESPONSES}/{id}")).data.get("status") == "in_progress"

    response = await streamed_end(client, id)
    assert (response["error"], bool(text_of(response))) == (None, True)
    other = await rig.gateway(worker, **storage)
    assert (await other.get(f"{RESPONSES}/{id}")).data == response


@pytest.mark.parametrize("write", ["finish_response", "append_items"])
async def test_a_write_whose_answer_was_lost_counts_once(rig, monkeypatch, write):
    real = getattr(MemoryBackend, write)

    async def unanswered(*arguments):
        monkeypatch.setattr(MemoryBackend, write, real)
        await real(*arguments)
        raise TimeoutError

    _, client = await start(rig, history_backend="memory")
    conversation = (await client.post("/v1/conversations", {})).data["id"]
    monkeypatch.setattr(MemoryBackend, write, unanswered)

    id = (await create(client, background=True, conversation=conversation))["id"]

    response = await streamed_end(client, id)
    assert response["status"] in ("completed", "incomplete")
    assert (await client.get(f"{RESPONSES}/{id}")).data == response
    assert len((await client.get(f"/v1/conversations/{conversation}/items")).data["data"]) == 2


async def test_it_is_given_up_after_a_lease_and_its_id_logged(rig, monkeypatch, caplog, lease):
    lease(0.1)
    monkeypatch.setattr(MemoryBackend, "finish_response", hang)
    _, client = await start(rig, history_backend="memory")

    id = (await create(client, background=True))["id"]

    await eventually(lambda: f"{id} could not be stored" in caplog.text)
    assert (await client.get(f"{RESPONSES}/{id}")).data["status"] == "failed"


async def test_it_does_not_hold_up_a_shutdown(monkeypatch, caplog, lease):
    lease(10 * PATIENCE)
    monkeypatch.setattr(MemoryBackend, "finish_response", hang)

    async with asyncio.timeout(PATIENCE), open_rig() as rig:
        _, client = await start(rig, history_backend="memory", shutdown_grace_period_secs=0)
        id = (await create(client, background=True))["id"]
        await eventually(lambda: "is unavailable" in caplog.text)

    assert f"{id} could not be stored" in caplog.text
