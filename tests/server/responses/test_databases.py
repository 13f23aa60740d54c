"""What needs more of a real database than one record at a time. `test_history.py` has the rest."""

import pytest

from herder.server.responses import background
from tests.agent.rig import REFUND, items, open_scene
from tests.api.responses.legality import check_stream, parse_stream
from tests.server.responses.agent import RESPONSES, create, post, read_until, start, text_of
from tests.server.rig import HELLO, eventually, open_rig
from tests.store.samples import LASTING, on
from tests.store.servers import PATIENCE

pytestmark = pytest.mark.slow


@on(*LASTING)
async def test_a_background_tool_loop_is_approved_and_replayed_through_another_gateway(rig, storage):
    scene = await open_scene(rig, **storage)
    other = await open_scene(rig, scene.shop, scene.worker, **storage)
    conversation = (await scene.client.post("/v1/conversations", {})).data["id"]
    fields = {"tools": [scene.tool(require_approval="always")], "conversation": conversation}
    fields |= {"background": True, "stream": True}
    scene.say(REFUND, "Refunded.")

    (asked,) = items(await scene.create(**fields), "mcp_approval_request")
    answer = {"type": "mcp_approval_response", "approval_request_id": asked["id"], "approve": True}
    done = await other.create(input=[answer], **fields)

    assert (text_of(done), scene.shop.calls) == ("Refunded.", [("refund", 7)])
    again = await scene.client.get(f"{RESPONSES}/{done['id']}?stream=true&starting_after=2")
    assert parse_stream(again.raw) == other.events[3:]
    await scene.create(**fields)
    assert scene.prompts[2].startswith(scene.prompts[1] + "Refunded.")
    assert len(scene.shop.calls) == 1


@on(*LASTING)
async def test_a_response_that_is_cut_by_a_shutdown_is_stored_as_failed(rig, storage):
    worker, client = await start(rig, **storage)
    worker.hold(after=2)

    async with open_rig() as brief:
        leaving = await brief.gateway(worker, **storage)
        streams = [
            await client.session.post(leaving.url + RESPONSES, json={"input": "a", "stream": True, **fields})
            for fields in ({}, {"background": True})
        ]
        seen = [await read_until(each, "response.output_text.delta") for each in streams]

    for stream, events in zip(streams, seen, strict=True):
        response = check_stream(events + parse_stream(await stream.text()))
        assert (response["status"], response["error"]["code"]) == ("failed", "draining")
        assert (await client.get(f"{RESPONSES}/{response['id']}")).data == response


@on("postgres", "redis")
async def test_a_cancel_reaches_the_gateway_that_runs_the_response(rig, storage, monkeypatch):
    monkeypatch.setattr(background, "STORE_CHECK_SECS", 0.05)
    worker, client = await start(rig, **storage)
    other = await rig.gateway(worker, **storage)
    worker.hold(after=1)
    path = f"{RESPONSES}/{(await create(client, background=True))['id']}"
    call = await worker.called(sent=1)

    async with other.session.get(f"{other.url}{path}?stream=true") as stream:
        await other.post(f"{path}/cancel")
        followed = check_stream(parse_stream(await stream.text()))
    await worker.idle()

    assert (followed["status"], call.aborted) == ("cancelled", True)


@on("postgres", "redis")
async def test_an_outage_fails_only_what_needs_the_database(rig, request, backend, storage):
    worker, client = await start(rig, **storage)
    before = await create(client)
    path = f"{RESPONSES}/{before['id']}"
    hold = worker.hold(after=1, times=1)
    running = await client.session.post(client.url + RESPONSES, json={"input": "a", "stream": True})
    events = await read_until(running, "response.output_text.delta")

    with request.getfixturevalue(f"{backend}_server").stopped():
        hold.release()
        cut = check_stream(events + parse_stream(await running.text()))
        refused = [
            await post(client, stream=True),
            await post(client, background=True),
            await post(client, store=False, previous_response_id=before["id"]),
            await client.get(path),
            await client.post("/v1/conversations", {}),
        ]
        assert text_of(await create(client, store=False, stream=True))
        assert (await client.post("/v1/messages", {"max_tokens": 2, "messages": HELLO})).status == 200
        assert (await client.chat(max_tokens=2)).status == 200

    async def back():
        return (await client.get(path)).data == before

    assert (cut["status"], cut["error"]["code"]) == ("failed", "storage_unavailable")
    assert {(each.status, each.data["error"]["code"]) for each in refused} == {(503, "storage_unavailable")}
    await eventually(back, PATIENCE)
    await create(client, previous_response_id=before["id"])
