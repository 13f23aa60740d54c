import asyncio

import openai
import pytest
from websockets.exceptions import ConnectionClosed

from herder.server.responses import socket as socket_module
from tests.server.rig import eventually

ENDS = ("response.completed", "response.incomplete", "response.failed", "error")


@pytest.fixture
async def worker(rig):
    return await rig.worker()


async def events_to_end(socket):
    events = [await socket.recv()]
    while events[-1].type not in ENDS:
        events.append(await socket.recv())
    return events


async def answer(socket, **fields):
    await socket.response.create(model="sim", **fields)
    return (await events_to_end(socket))[-1]


async def close_code(socket):
    with pytest.raises(ConnectionClosed) as closed:
        await socket.recv()
    return closed.value.rcvd.code


async def test_the_events_are_those_of_a_stream_and_the_response_is_stored(rig, worker):
    client = await rig.gateway(worker)
    worker.say('Two\n\ndata: "lines"', times=None)
    streamed = [
        each async for each in await client.openai.responses.create(model="sim", input="Hi", stream=True)
    ]

    async with client.openai.responses.connect() as socket:
        await socket.response.create(model="sim", input="Hi")
        events = await events_to_end(socket)

    assert [(e.type, e.sequence_number) for e in events] == [(e.type, e.sequence_number) for e in streamed]
    stored = await client.openai.responses.retrieve(events[-1].response.id)
    assert stored.output_text == events[-1].response.output_text == 'Two\n\ndata: "lines"'


async def test_an_unstored_response_is_continued_on_its_socket_alone(rig, worker):
    client = await rig.gateway(worker)
    for text in ("Nile", "Long", "Blue"):
        worker.say(text)
    stored = await client.openai.responses.create(model="sim", input="River?")

    async with client.openai.responses.connect() as socket:
        warm = await answer(socket, input=[], generate=False, store=False, previous_response_id=stored.id)
        assert (warm.response.output, len(worker.calls)) == ([], 1)
        second = await answer(socket, input="Length?", store=False, previous_response_id=warm.response.id)
        third = await answer(socket, input="Colour?", previous_response_id=second.response.id)
    await client.openai.responses.create(model="sim", input="Thanks", previous_response_id=third.response.id)

    said = ("River?", "Nile", "Length?", "Long", "Colour?", "Blue", "Thanks")
    prompt = worker.calls[-1].prompt
    assert [prompt.count(each) for each in said] == [1] * 7
    assert sorted(said, key=prompt.index) == list(said)
    assert third.response.previous_response_id == second.response.id
    with pytest.raises(openai.NotFoundError):
        await client.openai.responses.retrieve(second.response.id)
    async with client.openai.responses.connect() as other:
        refused = await answer(other, input="Hi", previous_response_id=second.response.id)
    assert refused.error.code == "previous_response_not_found"


async def test_an_unstored_response_of_a_conversation_is_continued_with_its_items(rig, worker):
    client = await rig.gateway(worker)
    conversation = await client.openai.conversations.create(items=[{"role": "user", "content": "I am Ada."}])

    async with client.openai.responses.connect() as socket:
        first = await answer(socket, input="Hi.", store=False, conversation=conversation.id)
        await answer(socket, input="Who am I?", store=False, previous_response_id=first.response.id)

    assert worker.calls[1].prompt.startswith(worker.calls[0].prompt)


async def test_a_stream_keeps_its_order_and_holds_up_no_other(rig, worker):
    client = await rig.gateway(worker)
    worker.hold(times=1)

    async with client.openai.responses.connect() as socket:
        await socket.response.create(model="sim", input="first", stream_id="a", instructions="1")
        await worker.called()
        await socket.response.create(model="sim", input="second", stream_id="a", instructions="2")
        other = await answer(socket, input="third", stream_id="b")
        assert (other.stream_id, len(worker.calls)) == ("b", 2)
        worker.release()
        ends = [(await events_to_end(socket))[-1] for _ in range(2)]

    assert [(each.stream_id, each.response.instructions) for each in ends] == [("a", "1"), ("a", "2")]


async def test_errors_leave_the_socket_usable(rig, worker):
    client = await rig.gateway(worker, disable_retries=True)

    async with client.openai.responses.connect() as socket:
        for message, status, param in (
            ("{", 400, None),
            ('{"input": "Hi"}', 400, "type"),
            ('{"type": "response.steer"}', 400, "type"),
            ('{"type": "response.create", "input": "Hi", "background": true}', 400, "background"),
            ('{"type": "response.create", "input": "Hi", "top_p": 7}', 400, "top_p"),
            ('{"type": "response.create", "input": "Hi", "stream_id": ""}', 400, "stream_id"),
            ('{"type": "response.create", "input": "Hi", "model": "other"}', 404, "model"),
        ):
            await socket.send_raw(message)
            event = await socket.recv()
            assert (event.type, event.status, event.error.param) == ("error", status, param)
        worker.fail(500)
        assert (await answer(socket, input="Hi")).status == 500
        worker.fail(500, after=2)
        assert (await answer(socket, input="Hi")).type == "response.failed"
        assert (await answer(socket, input="Hi")).type == "response.completed"
    assert await client.loads() == [0]


async def test_each_response_has_its_own_deadline(rig, worker):
    client = await rig.gateway(worker, request_timeout_secs=2)
    worker.hold(after=1, times=1)

    async with client.openai.responses.connect() as socket:
        assert (await answer(socket, input="Hi")).response.error.code == "request_timeout"
        assert (await answer(socket, input="Hi", max_output_tokens=1)).type == "response.incomplete"


async def test_unfinished_responses_are_bounded_and_end_with_the_socket(rig, worker):
    client = await rig.gateway(worker)
    worker.hold(after=1)

    async with client.openai.responses.connect() as socket:
        await socket.response.create(model="sim", input="Hi")
        id = (await socket.recv()).response.id
        for _ in range(socket_module.MAX_UNFINISHED):
            await socket.response.create(model="sim", input="Hi")
        refused = (await events_to_end(socket))[-1]

    assert (refused.status, refused.error.headers) == (429, {"retry-after": "1"})
    await worker.idle()
    assert ([call.outcome for call in worker.calls], await client.loads()) == (["aborted"], [0])
    assert (await client.openai.responses.retrieve(id)).status == "cancelled"


async def test_an_old_socket_finishes_its_work_and_closes(rig, worker, monkeypatch):
    monkeypatch.setattr(socket_module, "LIFETIME_SECS", 2)
    client = await rig.gateway(worker)
    worker.hold()

    async with client.openai.responses.connect() as socket:
        await socket.response.create(model="sim", input="Hi")
        await asyncio.sleep(2.1)
        assert (await answer(socket, input="Hi")).error.code == "websocket_connection_limit_reached"
        worker.release()
        assert (await events_to_end(socket))[-1].type == "response.completed"
        assert await close_code(socket) == 1001


async def test_shutdown_closes_an_idle_socket_and_waits_for_a_busy_one(stoppable, worker):
    client, stop = await stoppable(worker, grace=600)
    worker.hold()

    async with client.openai.responses.connect() as idle, client.openai.responses.connect() as busy:
        await busy.response.create(model="sim", input="Hi")
        await eventually(lambda: worker.calls)
        stopping = stop()
        assert await close_code(idle) == 1001
        assert (await answer(busy, input="More")).error.code == "draining"
        worker.release()
        assert (await events_to_end(busy))[-1].type == "response.completed"
        assert await close_code(busy) == 1001
    await stopping


async def test_a_response_that_outlasts_the_grace_period_fails(stoppable, worker):
    client, stop = await stoppable(worker, grace=0)
    worker.hold(after=1)

    async with client.openai.responses.connect() as socket:
        await socket.response.create(model="sim", input="Hi")
        await socket.recv()
        stopping = stop()
        assert (await events_to_end(socket))[-1].response.error.code == "draining"
        assert await close_code(socket) == 1001
    await stopping
