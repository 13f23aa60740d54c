"""Two gateways that share a real Redis and a real PostgreSQL."""

import asyncio
import contextlib
import itertools
import uuid

import pytest

from herder.peers.redis_link import CALL_SECS
from tests.api.responses.legality import check_stream
from tests.cli.commands import FREE_PORTS
from tests.peers.hearing import heard_by
from tests.server.responses.agent import RESPONSES, create, next_event, post, read_until, text_of
from tests.server.rig import HELLO, eventually, open_rig


@pytest.fixture
def shared(redis_server, postgres_server):
    return postgres_server.empty_database() | {"state_url": redis_server.empty_database()["redis_url"]}


@pytest.fixture
def replicas(rig, shared):
    async def replicas(*workers, **settings):
        pair = [await rig.gateway(*workers, **shared | settings) for _ in range(2)]
        await together(pair)
        return pair

    return replicas


async def together(replicas):
    for one in replicas:
        await one.until_metric("herder_peers", len(replicas) - 1)


async def until_chat_gives(client, status):
    async def gives():
        return (await client.chat(max_tokens=1)).status == status

    await eventually(gives)


async def hold_one_request(rig, client, worker):
    worker.hold(times=1)
    _, writer = await client.open_raw("/v1/chat/completions", {"model": worker.model, "messages": HELLO})
    rig.stack.callback(writer.close)
    await worker.called()


async def test_a_conversation_alternates_and_stays_on_the_worker_that_has_it(rig, replicas, protocol):
    workers = [await rig.worker(protocol) for _ in range(4)]
    pair = await replicas(*workers)

    for topic in range(3):
        previous, served_by = None, set()
        for turn, (client, other) in zip(range(4), itertools.cycle([pair, pair[::-1]])):
            text = f"Topic {topic}, turn {turn}. " * 60
            reply = await heard_by(other, workers, post(client, input=text, previous_response_id=previous))
            previous = reply.data["id"]
            served_by.add(reply.headers["x-smg-routed-worker-id"])
        assert len(served_by) == 1
    last = next(call for worker in workers for call in worker.calls if "Topic 2, turn 3" in call.prompt)
    assert all(f"Topic 2, turn {turn}" in last.prompt for turn in range(4))
    assert last.cached_tokens > len(last.prompts[0]) / 2


async def test_load_is_seen_by_all_and_by_a_newcomer_and_goes_with_its_replica(rig, shared):
    worker = await rig.worker()
    staying = await rig.gateway(worker, **shared)
    worker.hold()
    async with open_rig() as other:
        leaving = await other.gateway(worker, **shared)
        _, writer = await leaving.open_raw("/v1/chat/completions", {"messages": HELLO})
        rig.stack.callback(writer.close)
        await staying.until_loads(1)
        newcomer = await rig.gateway(worker, **shared)
        await newcomer.until_loads(1)
        assert [await one.metric("smg_worker_requests_active") for one in (leaving, staying)] == [1, 0]
    for one in (staying, newcomer):
        await one.until_loads(0)


@pytest.mark.slow
async def test_a_killed_replica_s_load_and_places_are_freed(rig, start, redis_server):
    worker, state_url = await rig.worker(), redis_server.empty_database()["redis_url"]
    flags = "--worker-urls", worker.url, "--state-url", state_url, "--max-concurrent-requests", 1
    doomed = start("launch", *FREE_PORTS, *flags)
    client = await rig.client((await asyncio.to_thread(doomed.expect, r"listening on (\S+),"))[1])
    survivor = await rig.gateway(worker, state_url=state_url, max_concurrent_requests=1, queue_size=0)
    await client.until_statuses("ready")
    await hold_one_request(rig, client, worker)
    await survivor.until_loads(1)
    await until_chat_gives(survivor, 429)

    doomed.process.kill()

    await survivor.until_metric("herder_peers", 0)
    await survivor.until_loads(0)
    await until_chat_gives(survivor, 200)


async def test_changes_to_workers_reach_all_and_outlast_every_replica(rig, shared):
    listed, added, removed = [await rig.worker() for _ in range(3)]

    async def view(client):
        return [(each["url"], each["status"], each["priority"]) for each in await client.workers()]

    async with open_rig() as first:
        one, other = pair = [await first.gateway(listed, **shared) for _ in range(2)]
        await together(pair)
        paths = [
            (await one.post("/workers", {"url": each.url})).headers["location"] for each in (added, removed)
        ]
        assert (await other.send("PATCH", paths[0], {"priority": 7})).status == 202
        await other.send("DELETE", paths[1])
        await one.post(f"/workers/{(await other.workers())[0]['id']}/drain")
        for client in pair:
            await client.until_statuses("draining", "ready")
        expected = await view(one)
        assert await view(other) == expected == [(listed.url, "draining", 50), (added.url, "ready", 7)]

    later = await rig.gateway(listed, wait=False, **shared)
    await later.until_statuses("draining", "ready")
    assert await view(later) == expected


async def test_a_routing_key_keeps_its_worker_on_every_replica(rig, replicas, shared):
    workers = [await rig.worker() for _ in range(4)]
    one, other = await replicas(*workers, policy="manual")

    async def placed(client):
        replies = [await client.chat({"x-smg-routing-key": f"user{n}"}, max_tokens=1) for n in range(12)]
        await other.until_loads(0, 0, 0, 0)
        return [reply.headers["x-smg-routed-worker-id"] for reply in replies]

    first = await placed(one)
    newcomer = await rig.gateway(*workers, policy="manual", **shared)
    await together([one, other, newcomer])

    assert len(set(first)) > 1
    assert await placed(other) == await placed(newcomer) == first


async def test_limits_hold_across_replicas(rig, replicas, tmp_path):
    (limits := tmp_path / "limits.yaml").write_text("default_policy: {requests_per_minute: 3}")
    worker = await rig.worker()
    settings = {"tenant_rate_limit_enabled": True, "tenant_rate_limit_config": str(limits)}
    one, other = await replicas(worker, max_concurrent_requests=1, queue_size=1, **settings)
    worker.hold()

    first = asyncio.create_task(one.chat())
    await worker.called()
    second = asyncio.create_task(other.chat())
    await other.until_metric("herder_admission_queued", 1)
    assert ((await one.chat()).data["error"]["code"], len(worker.calls)) == ("queue_full", 1)
    worker.release()

    assert [(await each).status for each in (first, second, other.chat())] == [200] * 3
    assert [(await each.chat()).data["error"]["code"] for each in (one, other)] == ["rate_limit_exceeded"] * 2


async def test_a_background_response_is_read_and_cancelled_through_the_other(rig, replicas, monkeypatch):
    monkeypatch.setattr("herder.server.responses.background.STORE_CHECK_SECS", 3600)
    worker = await rig.worker()
    one, other = await replicas(worker)
    worker.hold(after=3)
    path = f"{RESPONSES}/{(await create(one, background=True))['id']}"
    call = await worker.called(sent=3)

    async with other.session.get(f"{other.url}{path}?stream=true") as stream:
        events = await read_until(stream, "response.output_text.delta")
        assert (await other.get(path)).data["status"] == "in_progress"
        cancelled = (await other.post(f"{path}/cancel")).data
        await worker.until(lambda: call.aborted)
        events += await read_until(stream, "response.incomplete")
        assert await stream.read() == b""

    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (cancelled["status"], bool(text_of(cancelled))) == ("cancelled", True)
    assert (await one.get(path)).data == cancelled


async def test_a_stream_is_resumed_through_the_other(rig, replicas):
    worker = await rig.worker()
    one, other = await replicas(worker)
    worker.hold(after=3)
    body = {"input": "hello", "background": True, "stream": True}
    async with one.session.post(one.url + RESPONSES, json=body) as stream:
        events = await read_until(stream, "response.output_text.delta")
    path = f"{RESPONSES}/{events[0]['response']['id']}?stream=true&starting_after={len(events) - 2}"

    async with other.session.get(other.url + path) as stream:
        assert await next_event(stream) == events[-1]
        worker.release()
        events += await read_until(stream, "response.completed")

    assert check_stream(events)["status"] == "completed"


@contextlib.asynccontextmanager
async def out(server, how):
    """Stopping and starting block, and the gateways run on this loop."""
    outage = getattr(server, how)()
    await asyncio.to_thread(outage.__enter__)
    try:
        yield
    finally:
        await asyncio.to_thread(outage.__exit__, None, None, None)


@pytest.mark.slow
async def test_a_redis_that_comes_back_empty_is_filled_again(rig, redis_server):
    worker, added = await rig.worker(), await rig.worker(model="added")
    state_url = redis_server.empty_database()["redis_url"]
    settings = {"state_url": state_url, "max_concurrent_requests": 1, "queue_size": 0}

    def stored_workers():
        with redis_server.client() as redis:
            return redis.hkeys("herder:state:0:table:workers")

    async with open_rig() as first:
        one, other = pair = [await first.gateway(worker, **settings) for _ in range(2)]
        await one.post("/workers", {"url": added.url})
        await hold_one_request(first, one, worker)
        await eventually(stored_workers)

        async with out(redis_server, "stopped"):
            (journal,) = redis_server.folder.glob("appendonly*")
            journal.rename(journal.with_name(f"lost-{uuid.uuid4()}"))
            await other.until_loads(0, 0)

        assert await eventually(stored_workers) == [added.url.encode()]
        await together(pair)
        await other.until_loads(1, 0)
        await until_chat_gives(other, 429)

    later = await rig.gateway(worker, wait=False, **settings)
    await later.until_statuses("ready", "ready")


@pytest.mark.slow
async def test_no_stored_response_is_lost_when_each_service_stops_under_load(
    rig, replicas, redis_server, postgres_server, caplog, monkeypatch
):
    monkeypatch.setattr("herder.peers.redis_link.CALL_SECS", CALL_SECS)
    worker, late = await rig.worker(), await rig.worker()
    pair = await replicas(worker, max_concurrent_requests=3)
    stored, failures, running = {}, [], True

    async def converse(client):
        for _ in range(5000):
            reply = await post(client, max_output_tokens=16)
            if reply.status == 200:
                stored[reply.data["id"]] = reply.data
            else:
                failures.append(reply.status)
            await asyncio.sleep(0.02)
            if not running:
                return

    async def progress():
        goal = len(stored) + 20
        await eventually(lambda: len(stored) >= goal)

    async def says_it_is(state):
        return {(await one.get("/readiness")).data["shared_state"] for one in pair} == {state}

    load = asyncio.gather(*(converse(client) for client in pair * 3))
    try:
        await progress()
        for how in ("frozen", "stopped"):
            async with out(redis_server, how):
                await eventually(lambda: says_it_is("down"))
                await pair[0].post("/workers", {"url": late.url})
                await progress()
            await eventually(lambda: says_it_is("up"))
            await together(pair)
            await pair[1].until_statuses("ready", "ready")
        assert (failures, "serving on local state" in caplog.text) == ([], True)
        async with out(postgres_server, "stopped"):
            await eventually(lambda: len(failures) > 10)
            assert (await pair[0].chat()).status == 200
        await progress()
    finally:
        running = False
        await load

    assert set(failures) == {503}
    for (id, response), client in zip(stored.items(), itertools.cycle(pair)):
        assert (await client.get(f"{RESPONSES}/{id}")).data == response
    for client in pair:
        await client.until_loads(0, 0)
