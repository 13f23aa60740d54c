"""Clients that leave, wait or stop reading."""

import asyncio
import socket

import aiohttp
import pytest

from herder import Gateway, GatewaySettings
from tests.server.rig import HELLO, events_of, eventually, streamed_text

CHAT = "/v1/chat/completions"
APIS = {
    CHAT: {"messages": HELLO},
    "/v1/completions": {"prompt": "a b"},
    "/generate": {"text": "a b"},
}


@pytest.mark.parametrize(("stream", "sent"), [(True, 0), (True, 3), (False, 3)])
async def test_a_client_that_leaves_aborts_the_worker(rig, protocol, stream, sent):  # Field case 23
    worker = await rig.worker(protocol, runtime="sglang")
    client = await rig.gateway(worker)
    worker.hold(after=sent)

    for count, (path, fields) in enumerate(APIS.items(), 1):
        reader, writer = await client.open_raw(path, fields | {"stream": stream})
        call = await worker.called(count, sent=sent)
        if stream and sent:
            await reader.readuntil(worker.tokenizer.decode(call.sent[-1:]).encode())
        writer.close()
        await worker.idle()
        assert call.aborted

    await client.until_loads(0)
    assert await client.metric("smg_router_request_errors_total", error_type="cancelled") == len(APIS)
    if stream:
        assert await client.metric("smg_router_tokens_total", token_type="output") >= sent * len(APIS)


async def test_a_client_that_leaves_the_queue_never_reaches_a_worker(rig):  # Field case 23
    worker = await rig.worker()
    client = await rig.gateway(worker, max_concurrent_requests=1)
    hold = worker.hold()
    first = asyncio.create_task(client.chat())
    await worker.called()

    for path, fields in APIS.items():
        _, writer = await client.open_raw(path, fields | {"stream": True})
        await client.until_metric("herder_admission_queued", 1)
        writer.close()
        await client.until_metric("herder_admission_queued", 0)
    hold.release()

    assert ((await first).status, (await client.chat()).status, len(worker.calls)) == (200, 200, 2)


async def test_cancelled_requests_leak_no_load(rig, protocol):  # Field case 24
    worker = await rig.worker(protocol)
    client = await rig.gateway(worker)
    hold = worker.hold(head=True)
    survivor = asyncio.create_task(client.chat())
    await worker.called()

    leavers = [await client.open_raw(CHAT, {"messages": HELLO, "stream": n % 2 == 0}) for n in range(200)]
    await worker.called(201)
    for _, writer in leavers:
        writer.close()

    await client.until_loads(1)
    await worker.until(lambda: worker.running == 1)
    hold.release()
    assert (await survivor).status == 200
    assert await client.loads() == [0]


async def test_keep_alives_carry_a_stream_through_silence(rig, protocol):  # Field case 26
    worker = await rig.worker(protocol)
    client = await rig.gateway(worker, sse_keepalive_secs=0.05)
    hold = worker.hold(head=True)

    body = {"messages": HELLO, "stream": True, "max_tokens": 4}
    async with client.session.post(client.url + CHAT, json=body) as reply:
        for _ in range(3):
            assert await reply.content.readuntil(b"\n\n") == b": keep-alive\n\n"
        hold.release()
        events = events_of(await reply.text())

    assert (streamed_text(events), events[-1]) == (worker.expected(HELLO, 4), "[DONE]")


async def test_an_error_after_a_keep_alive_is_an_event(rig, protocol):
    worker = await rig.worker(protocol)
    client = await rig.gateway(worker, sse_keepalive_secs=0.05)
    hold = worker.hold(head=True)
    worker.fail(400, "No such thing")

    async with client.session.post(client.url + CHAT, json={"messages": HELLO, "stream": True}) as reply:
        hold.release()
        events = events_of(await reply.text())

    assert [event["error"]["message"] for event in events] == ["No such thing"]


async def open_narrow(client, body):
    """A connection whose kernel buffers fill quickly."""
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    sock.connect(("127.0.0.1", int(client.url.rpartition(":")[2])))
    return await client.open_raw(CHAT, body, sock)


LONG_REPLY = {"messages": HELLO, "stream": True, "max_tokens": 12_000, "logprobs": True, "top_logprobs": 10}


@pytest.mark.slow
async def test_a_client_that_stops_reading_holds_up_only_itself(rig, protocol):
    worker = await rig.worker(protocol)
    client = await rig.gateway(worker)
    reader, writer = await open_narrow(client, LONG_REPLY)
    await worker.called(sent=2000)

    assert (await client.chat()).status == 200
    assert await client.loads() == [1]

    received = bytearray()
    while not received.endswith(b"0\r\n\r\n"):
        received += await reader.read(2**20)
    writer.close()
    assert streamed_text(events_of(received.decode())) == worker.expected(HELLO, 12_000)


@pytest.mark.slow
async def test_a_client_that_never_reads_is_dropped(rig, protocol):
    worker = await rig.worker(protocol)
    client = await rig.gateway(worker, client_stall_timeout_secs=0.3)

    _, writer = await open_narrow(client, LONG_REPLY | {"max_tokens": 30_000})
    await worker.called()

    await client.until_loads(0)
    await worker.idle()
    assert await client.metric("smg_router_request_errors_total", error_type="cancelled") == 1
    writer.close()


async def test_a_full_queue_is_a_429_and_a_long_wait_a_503(rig):
    worker = await rig.worker()
    client = await rig.gateway(worker, max_concurrent_requests=1, queue_size=1, queue_timeout_secs=1.5)
    hold = worker.hold()
    served = asyncio.create_task(client.chat())
    await worker.called()

    replies = await asyncio.gather(client.chat(), client.chat())
    hold.release()

    assert sorted((reply.status, reply.headers["retry-after"]) for reply in replies) == [
        (429, "1"),
        (503, "1"),
    ]
    assert (await served).status == 200


@pytest.mark.parametrize("stream", [False, True])
async def test_the_deadline_fails_the_request_and_aborts_the_worker(rig, protocol, stream):
    worker = await rig.worker(protocol)
    client = await rig.gateway(worker, request_timeout_secs=2)
    worker.hold(after=2)

    reply = await client.chat(stream=stream)

    error = (events_of(reply.raw)[-1] if reply.status == 200 else reply.data)["error"]
    assert (error["code"], reply.status) == ("request_timeout", 200 if stream else 504)
    await worker.idle()
    assert await client.metric("smg_router_request_errors_total", error_type="timeout") == 1


async def test_shutting_down_turns_readiness_off_and_lets_open_requests_end(rig):
    worker = await rig.worker()
    gateway = Gateway(GatewaySettings(port=0, prometheus_port=0, worker_urls=(worker.url,)))
    await gateway.__aenter__()
    await gateway.wait_ready()
    client = await rig.client(gateway.url)
    hold = worker.hold(after=2)
    open_request = asyncio.create_task(client.chat(stream=True, max_tokens=5))
    await worker.called()

    stopping = asyncio.create_task(gateway.__aexit__(None, None, None))

    async def draining():
        return (await client.get("/readiness")).data.get("reason") == "draining"

    await eventually(draining)
    assert ((await client.chat()).status, (await client.get("/health")).status) == (503, 200)
    hold.release()
    assert streamed_text(events_of((await open_request).raw)) == worker.expected(HELLO, 5)
    await stopping
    with pytest.raises(aiohttp.ClientConnectionError):
        await client.get("/health")


async def test_requests_that_outlast_the_grace_period_are_told(rig):
    worker = await rig.worker()
    worker.hold(after=2)
    settings = GatewaySettings(
        port=0, prometheus_port=0, worker_urls=(worker.url,), shutdown_grace_period_secs=0
    )

    async with Gateway(settings) as gateway:
        await gateway.wait_ready()
        client = await rig.client(gateway.url)
        whole = asyncio.create_task(client.chat())
        await worker.called()
        stream = await client.session.post(client.url + CHAT, json={"messages": HELLO, "stream": True})

    assert ((await whole).status, events_of(await stream.text())[-1]["error"]["code"]) == (503, "draining")
