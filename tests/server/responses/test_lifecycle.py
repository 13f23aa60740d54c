"""Clients that leave or wait, workers that fail, and a store that is slow or down."""

import asyncio
import json

import pytest

from herder.core.errors import Unavailable
from herder.sim.vocabulary import random_text
from herder.store.memory import MemoryBackend
from tests.api.responses.legality import check_stream, parse_stream
from tests.server.responses.agent import RESPONSES, create, next_event, post, read_until, start, text_of
from tests.server.rig import eventually


@pytest.fixture
def finished(monkeypatch):
    """The responses as they are finished in the store, for those whose id no client learns."""
    bodies, finish = [], MemoryBackend.finish_response

    async def watched(self, key, body, *rest):
        bodies.append(json.loads(body))
        return await finish(self, key, body, *rest)

    monkeypatch.setattr(MemoryBackend, "finish_response", watched)
    return bodies


def break_store(monkeypatch, method):
    async def down(*_):
        raise TimeoutError

    monkeypatch.setattr(MemoryBackend, method, down)


@pytest.mark.parametrize(("stream", "sent"), [(True, 0), (True, 3), (False, 3)])
async def test_a_client_that_leaves_aborts_the_worker(rig, finished, stream, sent):  # Field case 23
    worker, client = await start(rig)
    worker.hold(after=sent)

    reader, writer = await client.open_raw(RESPONSES, {"input": "hello", "stream": stream})
    call = await worker.called(sent=sent)
    if stream and sent:
        await reader.readuntil(json.dumps(worker.tokenizer.decode(call.sent[-1:])).encode())
    writer.close()
    await worker.idle()

    (record,) = await eventually(lambda: finished)
    stored = (await client.get(f"{RESPONSES}/{record['id']}")).data
    assert (call.aborted, stored["status"]) == (True, "cancelled")
    assert stored["usage"]["output_tokens"] == await client.metric(
        "smg_router_tokens_total", token_type="output"
    )
    if stream and sent:
        assert (stored["usage"]["input_tokens"], stored["usage"]["output_tokens"]) == (
            len(call.prompt_ids),
            sent,
        )
        assert (text_of(stored), stored["output"][0]["status"]) == (
            worker.tokenizer.decode(call.sent),
            "incomplete",
        )
    await client.until_loads(0)


async def test_a_client_that_leaves_the_queue_never_reaches_a_worker(rig, finished):  # Field case 23
    worker, client = await start(rig, max_concurrent_requests=1)
    hold = worker.hold()
    first = asyncio.create_task(create(client))
    await worker.called()

    _, writer = await client.open_raw(RESPONSES, {"input": "hello", "stream": True})
    await client.until_metric("herder_admission_queued", 1)
    writer.close()
    await eventually(lambda: finished)
    hold.release()
    await first

    assert ([each["status"] for each in finished], len(worker.calls)) == (["cancelled", "completed"], 1)


@pytest.mark.parametrize(("stream", "sent"), [(True, 0), (True, 3), (False, 3)])
@pytest.mark.slow
async def test_a_client_that_leaves_aborts_a_worker_that_speaks_chat(rig, finished, stream, sent):
    worker, client = await start(rig, protocol="http")
    worker.hold(after=sent)

    _, writer = await client.open_raw(RESPONSES, {"input": "hello", "stream": stream})
    call = await worker.called(sent=sent)
    writer.close()
    await worker.idle()

    (record,) = await eventually(lambda: finished)
    assert (call.aborted, record["status"]) == (True, "cancelled")
    await client.until_loads(0)


async def test_a_worker_that_dies_fails_the_stream(rig, protocol):  # Field case 25
    worker, client = await start(rig, protocol=protocol, disable_migration=True)
    worker.end_after(3)

    response = await create(client, stream=True)

    assert (response["status"], response["error"]["code"]) == ("failed", "worker_error")
    assert (response["usage"]["output_tokens"], response["output"][0]["status"]) == (3, "incomplete")
    assert (await client.get(f"{RESPONSES}/{response['id']}")).data == response


async def test_a_stream_goes_on_from_a_worker_that_dies(rig):  # Field case 25
    worker, client = await start(rig)
    whole = await create(client, max_output_tokens=8)
    worker.end_after(3)

    response = await create(client, stream=True, max_output_tokens=8)

    assert (text_of(response), response["usage"]["output_tokens"], len(worker.calls)) == (
        text_of(whole),
        8,
        3,
    )


@pytest.mark.parametrize("stream", [False, True])
async def test_an_early_error_is_a_status(rig, finished, stream):
    worker, client = await start(rig)
    worker.fail(400, "No such thing")

    reply = await post(client, stream=stream)

    assert (reply.status, reply.data["error"]["message"], finished) == (400, "No such thing", [])


@pytest.mark.parametrize("fails", [False, True])
async def test_heartbeats_are_real_events(rig, fails):  # Field case 26
    worker, client = await start(rig, sse_keepalive_secs=0.05)
    hold = worker.hold(head=True)
    if fails:
        worker.fail(400, "No such thing")

    async with client.session.post(client.url + RESPONSES, json={"input": "a", "stream": True}) as reply:
        events = [await next_event(reply) for _ in range(4)]
        hold.release()
        response = check_stream(events + parse_stream(await reply.text()))

    assert [event["type"] for event in events] == ["response.created", *["response.in_progress"] * 3]
    assert response["error"]["message"] == "No such thing" if fails else text_of(response)


async def test_the_last_event_waits_for_the_store(rig, monkeypatch):
    _, client = await start(rig)
    writing, written, finish = asyncio.Event(), asyncio.Event(), MemoryBackend.finish_response

    async def slow(*arguments):
        writing.set()
        await written.wait()
        return await finish(*arguments)

    monkeypatch.setattr(MemoryBackend, "finish_response", slow)
    async with client.session.post(client.url + RESPONSES, json={"input": "a", "stream": True}) as reply:
        events = await read_until(reply, "response.output_item.done")
        last = asyncio.create_task(next_event(reply))
        await writing.wait()
        id = events[0]["response"]["id"]
        early = await post(client, previous_response_id=id)
        assert (last.done(), early.status, early.data["error"]["param"]) == (
            False,
            400,
            "previous_response_id",
        )
        written.set()
        assert (await last)["response"] == (await client.get(f"{RESPONSES}/{id}")).data


async def test_a_store_that_is_down_stops_only_what_needs_it(rig, monkeypatch):
    worker, client = await start(rig)
    break_store(monkeypatch, "create_response")

    refused = await post(client, stream=True)

    assert (refused.status, refused.data["error"]["code"]) == (Unavailable.status, "storage_unavailable")
    assert not worker.calls
    assert text_of(await create(client, store=False))


async def test_a_response_that_cannot_be_stored_never_looks_complete(rig, monkeypatch):
    _, client = await start(rig)
    break_store(monkeypatch, "finish_response")

    whole, streamed = await post(client), await create(client, stream=True)

    assert (whole.status, streamed["status"], streamed["error"]["code"]) == (
        503,
        "failed",
        "storage_unavailable",
    )
    assert (await client.get(f"{RESPONSES}/{streamed['id']}")).data["status"] == "failed"


@pytest.mark.slow
async def test_conversations_spread_out_and_each_stays_put(rig, protocol):  # Field case 28
    client = await rig.gateway(*[await rig.worker(protocol) for _ in range(4)], history_backend="memory")
    previous, homes = [None] * 8, [set() for _ in range(8)]

    for turn in range(5):
        for number in range(8):
            reply = await post(
                client,
                instructions=random_text(200, "shared"),
                input=random_text(20 if turn else 600, f"{number}.{turn}"),
                previous_response_id=previous[number],
                max_output_tokens=4,
            )
            previous[number] = reply.data["id"]
            homes[number].add(reply.headers["x-smg-routed-worker-id"])

    assert ([len(home) for home in homes], len(set.union(*homes))) == ([1] * 8, 4)
