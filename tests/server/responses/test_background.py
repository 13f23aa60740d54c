"""Responses that outlive their client."""

import asyncio

import pytest

from herder import Gateway, GatewaySettings
from herder.server.responses import background, resume
from tests.api.responses.legality import check_stream, parse_stream
from tests.server.responses.agent import RESPONSES, create, next_event, post, read_until, start, text_of
from tests.server.rig import eventually

STREAM = {"input": "hello", "background": True, "stream": True}


async def until_status(client, id, status):
    async def reached():
        response = (await client.get(f"{RESPONSES}/{id}")).data
        return response["status"] == status and response

    return await eventually(reached)


async def replay(client, id, after=""):
    return parse_stream((await client.get(f"{RESPONSES}/{id}?stream=true&starting_after={after}")).raw)


@pytest.mark.slow
async def test_a_stream_resumes_live_and_after_its_end(rig):
    worker, client = await start(rig)
    worker.say(" word" * 600)
    hold = worker.hold(after=500)

    async with client.session.post(client.url + RESPONSES, json=STREAM) as reply:
        seen = await read_until(reply, "response.output_text.delta")
        reply.close()
    id, after = seen[0]["response"]["id"], len(seen) - 1
    async with client.session.get(
        f"{client.url}{RESPONSES}/{id}?stream=true&starting_after={after}"
    ) as reply:
        seen.append(await next_event(reply))
        hold.release()
        events = seen + parse_stream(await reply.text())

    response = check_stream(events)
    assert [event["type"] for event in events[1:3]] == ["response.queued", "response.in_progress"]
    assert (response["status"], text_of(response)) == ("completed", " word" * 600)
    assert await replay(client, id) == events
    for after in (0, 400, len(events) - 2, len(events) - 1, len(events) + 5):
        assert await replay(client, id, after) == events[after + 1 :]


@pytest.mark.slow
async def test_it_waits_for_a_place_however_long(rig):
    worker, client = await start(rig, max_concurrent_requests=1, queue_size=0)
    hold = worker.hold()
    worker.say("done", times=None)
    first = await create(client, background=True)
    await until_status(client, first["id"], "in_progress")

    second = await create(client, background=True)
    assert ((await post(client)).status, second["status"], second["output"]) == (429, "queued", [])
    hold.release()

    assert text_of(await until_status(client, second["id"], "completed")) == "done"
    await client.until_metric("herder_background_responses", 0)


async def test_cancelling_aborts_the_worker_and_ends_the_stream(rig):
    worker, client = await start(rig, sse_keepalive_secs=0.05)
    worker.hold(after=1)

    async with client.session.post(client.url + RESPONSES, json=STREAM) as reply:
        events = await read_until(reply, "response.output_text.delta")
        events += await read_until(reply, "response.in_progress")
        id = events[0]["response"]["id"]
        cancelled = await client.post(f"{RESPONSES}/{id}/cancel")
        events += parse_stream(await reply.text())

    await worker.idle()
    assert check_stream(events) == cancelled.data == (await client.post(f"{RESPONSES}/{id}/cancel")).data
    assert (cancelled.data["status"], cancelled.data["usage"]["output_tokens"]) == ("cancelled", 1)
    assert (worker.calls[0].aborted, await replay(client, id)) == (True, events)


async def test_heartbeats_go_on_without_filling_the_journal(rig, monkeypatch):
    monkeypatch.setattr(resume, "HEARTBEAT_ROOM", 0)
    worker, client = await start(rig, sse_keepalive_secs=0.02)
    hold = worker.hold(head=True)

    async with client.session.post(client.url + RESPONSES, json=STREAM) as reply:
        await worker.called()
        events = [await next_event(reply) for _ in range(6)]
        hold.release()
        await reply.text()

    kept = await replay(client, events[0]["response"]["id"])
    assert (events[-1]["type"], events[-1]["sequence_number"]) == ("response.in_progress", 2)
    assert [event["type"] for event in kept].count("response.in_progress") == 1


async def test_deleting_stops_it(rig):
    worker, client = await start(rig)
    worker.hold()
    path = f"{RESPONSES}/{(await create(client, background=True))['id']}"
    await worker.called()

    assert (await client.send("DELETE", path)).data["deleted"]

    await worker.idle()
    assert (await client.get(path)).status == 404


async def test_a_failure_is_recorded(rig):
    worker, client = await start(rig)
    worker.fail(400, "No such thing")

    failed = await until_status(client, (await create(client, background=True))["id"], "failed")

    assert failed["error"]["message"] == "No such thing"


async def test_only_background_responses_are_cancelled_or_streamed_again(rig):
    _, client = await start(rig)
    path = f"{RESPONSES}/{(await create(client))['id']}"

    replies = await client.post(f"{path}/cancel"), await client.get(f"{path}?stream=true")

    assert [(reply.status, "background" in reply.raw) for reply in replies] == [(400, True)] * 2


@pytest.mark.parametrize(("count", "size"), [(1, 10**9), (1000, 100)])
async def test_their_number_and_size_are_bounded(rig, monkeypatch, count, size):
    monkeypatch.setattr(background, "MAX_HELD_BYTES", size)
    worker, client = await start(rig, max_background_responses=count)
    worker.hold()
    first = await create(client, background=True)

    refused = await post(client, background=True)
    await client.post(f"{RESPONSES}/{first['id']}/cancel")

    assert (refused.status, refused.data["error"]["code"]) == (429, "too_many_background_responses")
    assert (await post(client, background=True)).status == 200


@pytest.mark.parametrize(("grace", "status"), [(60, "completed"), (0, "failed")])
@pytest.mark.slow
async def test_shutting_down_waits_for_it_or_fails_it(rig, tmp_path, grace, status):
    path = str(tmp_path / "history.sqlite3")
    worker, other = await start(rig, history_backend="sqlite", history_path=path)
    ports = {"port": 0, "prometheus_port": 0}
    gateway = Gateway(
        GatewaySettings(
            **ports, worker_urls=(worker.url,), history_path=path, shutdown_grace_period_secs=grace
        )
    )
    await gateway.__aenter__()
    await gateway.wait_ready()
    client = await rig.client(gateway.url)
    worker.say("done")
    hold = worker.hold(after=1)
    id = (await create(client, background=True))["id"]
    await worker.called()

    stopping = asyncio.create_task(gateway.__aexit__(None, None, None))
    if grace:
        assert (await post(client, background=True)).data["error"]["code"] == "draining"
        hold.release()
    await stopping

    assert check_stream(await replay(other, id))["status"] == status


@pytest.mark.slow
async def test_another_gateway_can_follow_and_cancel_it(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(background, "STORE_CHECK_SECS", 0.02)
    monkeypatch.setattr(resume, "POLL_SECS", 0.02)
    shared = {"history_backend": "sqlite", "history_path": str(tmp_path / "history.sqlite3")}
    worker, owner = await start(rig, **shared)
    other = await rig.gateway(worker, **shared, sse_keepalive_secs=0.05)
    hold = worker.hold(after=1)
    doomed, followed = [(await create(owner, background=True))["id"] for _ in range(2)]
    await worker.called(2)

    assert (await other.post(f"{RESPONSES}/{doomed}/cancel")).data["status"] == "cancelled"
    await worker.until(lambda: worker.running == 1)
    async with other.session.get(f"{other.url}{RESPONSES}/{followed}?stream=true") as reply:
        created, heartbeat = await read_until(reply, "response.in_progress")
        hold.release()
        rest = [event for event in parse_stream(await reply.text()) if event["sequence_number"]]

    assert (heartbeat["sequence_number"], [created, *rest]) == (0, await replay(owner, followed))
    assert check_stream(await replay(owner, doomed))["status"] == "cancelled"
