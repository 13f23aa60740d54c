"""Clients that leave or wait, and workers that fail."""

import asyncio

import anthropic
import pytest

from tests.api.responses.legality import parse_stream
from tests.server.messages.agent import HELLO, PATH, assemble, create, sdk

STREAM = HELLO | {"stream": True, "max_tokens": 6}


@pytest.mark.parametrize(("stream", "sent"), [(True, 0), (True, 3), (False, 3)])
async def test_a_client_that_leaves_aborts_the_worker(rig, protocol, stream, sent):  # Field case 23
    worker = await rig.worker(protocol)
    client = await rig.gateway(worker)
    worker.hold(after=sent)

    reader, writer = await client.open_raw(PATH, HELLO | {"stream": stream})
    call = await worker.called(sent=sent)
    if stream and sent:
        await reader.readuntil(worker.tokenizer.decode(call.sent[-1:]).encode())
    writer.close()

    await worker.idle()
    await client.until_loads(0)
    assert call.aborted
    if stream:
        assert await client.metric("smg_router_tokens_total", token_type="output") >= sent


async def test_a_client_that_leaves_the_queue_never_reaches_a_worker(rig, protocol):  # Field case 23
    worker = await rig.worker(protocol)
    client = await rig.gateway(worker, max_concurrent_requests=1)
    hold = worker.hold()
    first = asyncio.create_task(client.post(PATH, HELLO))
    await worker.called()

    _, writer = await client.open_raw(PATH, STREAM)
    await client.until_metric("herder_admission_queued", 1)
    writer.close()
    await client.until_metric("herder_admission_queued", 0)
    hold.release()

    assert ((await first).status, len(worker.calls)) == (200, 1)


@pytest.mark.parametrize("fault", ["die_after", "end_after"])
async def test_a_cut_stream_ends_in_an_error_event(rig, protocol, fault):  # Field case 25
    worker = await rig.worker(protocol)
    client = await rig.gateway(worker, disable_migration=True)
    getattr(worker, fault)(3, times=2)

    kinds = [event["type"] for event in parse_stream((await client.post(PATH, STREAM)).raw)]

    assert kinds == ["message_start", "content_block_start", *["content_block_delta"] * 3, "error"]
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        await create(sdk(rig, client), True)


async def test_an_answer_that_nobody_has_seen_is_started_again(rig, protocol):
    worker = await rig.worker(protocol)
    client = await rig.gateway(worker, disable_migration=True)
    worker.end_after(3, done=True)

    reply = await client.post(PATH, HELLO | {"max_tokens": 6})

    assert reply.data["content"] == [{"type": "text", "text": worker.expected(HELLO["messages"], 6)}]
    assert (len(worker.calls), reply.data["usage"]["output_tokens"]) == (2, 6)


@pytest.mark.parametrize("after", [None, 0])
async def test_a_stream_is_retried_until_its_first_event(rig, protocol, after):
    worker = await rig.worker(protocol)
    client = await rig.gateway(worker)
    worker.fail(500, after=after)

    message = assemble((await client.post(PATH, STREAM)).raw)

    assert (message["content"][0]["text"], len(worker.calls)) == (worker.expected(HELLO["messages"], 6), 2)


async def test_pings_carry_a_stream_through_silence(rig, protocol):  # Field case 26
    worker = await rig.worker(protocol)
    client = await rig.gateway(worker, sse_keepalive_secs=0.05)
    hold = worker.hold(head=True)

    async with client.session.post(client.url + PATH, json=STREAM) as reply:
        for _ in range(3):
            assert await reply.content.readuntil(b"\n\n") == b'event: ping\ndata: {"type":"ping"}\n\n'
        hold.release()
        message = assemble(await reply.text())

    assert message["content"][0]["text"] == worker.expected(HELLO["messages"], 6)


@pytest.mark.parametrize(
    ("method", "path", "headers", "status", "kind"),
    [
        ("GET", PATH, {}, 405, "invalid_request_error"),
        ("POST", f"{PATH}/batches", {}, 404, "not_found_error"),
        ("POST", f"/v1{PATH}", {"anthropic-version": "2023-06-01"}, 404, "not_found_error"),
    ],
)
async def test_an_unknown_route_is_refused_in_anthropics_shape(rig, method, path, headers, status, kind):
    reply = await (await rig.gateway()).send(method, path, headers=headers)

    assert (reply.status, reply.data.get("type"), reply.data["error"]["type"]) == (status, "error", kind)
