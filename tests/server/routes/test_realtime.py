import base64
import json
import logging

import aiohttp
import pytest
import trustme
from websockets.exceptions import ConnectionClosed, InvalidStatus


@pytest.fixture
async def worker(rig):
    return await rig.worker("http", tasks=["realtime"])


async def speak(session, text):
    await session.input_audio_buffer.append(audio=base64.b64encode(text.encode()).decode())
    await session.input_audio_buffer.commit()


async def next_event(session):
    return json.loads(await session.recv_bytes())


async def rest_of(session):
    """The remaining events, and the frame that closed the socket."""
    events = []
    try:
        while True:
            events.append(await next_event(session))
    except ConnectionClosed as closed:
        return events, closed.rcvd


async def refusal(client, **options):
    with pytest.raises(InvalidStatus) as refused:
        await client.openai.realtime.connect(**options).enter()
    return refused.value.response.status_code, json.loads(refused.value.response.body)["error"]["message"]


async def test_a_session_holds_one_lease_and_counts_its_usage(rig, worker):
    client = await rig.gateway(worker, model_alias=("ears=sim",))

    async with client.openai.realtime.connect(model="ears") as session:
        await session.session.update(session={"type": "realtime", "model": "ears"})
        await session.send({"type": "session.update", "model": "ears"})
        await speak(session, "one two")
        events = [await next_event(session) for _ in range(4)]
        assert await client.loads() == [1]

    assert [each.get("delta") or each.get("text") for each in events] == [None, "one", " two", "one two"]
    asked = worker.calls[0].request
    assert [asked["model"], asked["events"][0]["session"]["model"], asked["events"][1]["model"]] == [
        "sim"
    ] * 3
    await client.until_loads(0)
    await client.until_metric("smg_router_tokens_total", 2, endpoint="realtime", token_type="output")
    assert worker.calls[0].outcome == "ended"


async def test_a_key_in_a_subprotocol_reaches_no_worker_and_no_log(rig, worker, caplog):
    caplog.set_level(logging.DEBUG)
    client = await rig.gateway(worker, tenant_api_key=("a:secret-key",), wait=False)
    await worker.until(lambda: "is ready" in caplog.text)
    protocols = ["openai-insecure-api-key.secret-key", "realtime"]
    headers = {"authorization": "Bearer secret-key"}

    async with client.session.ws_connect(
        f"{client.url}/v1/realtime", protocols=protocols, headers=headers
    ) as socket:
        await socket.receive_json()
        for size in (125, 126, 65_535, 65_536):
            await socket.send_bytes(b"\xff" * size)
            assert await socket.receive_bytes() == b"\xff" * size

    assert socket.protocol == "realtime"
    assert "secret-key" not in str(dict(worker.calls[0].headers)) + caplog.text


async def test_the_handshake_moves_on_from_workers_that_cannot_take_it(rig, worker):
    dead, unable = await rig.worker("http", tasks=["realtime"]), await rig.worker("http")
    client = await rig.gateway(dead, unable, worker, policy="round_robin")
    await dead.stop()

    for _ in range(3):
        async with client.openai.realtime.connect(model="sim") as session:
            assert (await next_event(session))["type"] == "session.created"

    await client.until_loads(0, 0, 0)


async def test_a_refusal_is_an_http_error(rig, worker):
    client = await rig.gateway(worker, await rig.worker("http", model="chat"), disable_retries=True)

    assert await refusal(client, model="chat") == (
        400,
        "The workers of the model 'chat' do not serve /v1/realtime",
    )
    assert (await refusal(client, model="other"))[0] == 404
    assert (await refusal(client, call_id="x")) == (400, "The query parameter 'call_id' is not served here")
    worker.fail(429, "Too many sessions")
    assert await refusal(client, model="sim") == (429, "Too many sessions")
    assert (await client.get("/v1/realtime?model=sim")).status == 426
    await worker.stop()
    status, message = await refusal(client, model="sim")
    assert (status, str(worker.port) in message) == (503, False)


@pytest.mark.parametrize(
    ("ending", "last", "code"),
    [("die_after", "error", 1011), ("end_after", "transcription.delta", 1000)],
)
async def test_the_client_learns_how_the_worker_ended(rig, worker, ending, last, code):
    client = await rig.gateway(worker)
    getattr(worker, ending)(2)

    async with client.openai.realtime.connect(model="sim") as session:
        await speak(session, "one two")
        events, close = await rest_of(session)

    assert (events[-1]["type"], close.code, len(worker.calls), await client.loads()) == (last, code, 1, [0])


async def test_a_session_has_a_deadline_and_a_message_limit(rig, worker):
    client = await rig.gateway(worker, request_timeout_secs=2, max_payload_size=1000)

    async with client.openai.realtime.connect(model="sim") as session:
        events, close = await rest_of(session)
    assert (events[-1]["error"]["code"], close.code) == ("request_timeout", 1011)

    async with client.openai.realtime.connect(model="sim") as session:
        await session.input_audio_buffer.append(audio="A" * 1000)
        assert (await rest_of(session))[1].code == aiohttp.WSCloseCode.MESSAGE_TOO_BIG
    await client.until_loads(0)


async def test_a_client_that_vanishes_frees_the_worker(rig, worker):
    client = await rig.gateway(worker)
    session = await client.openai.realtime.connect(model="sim").enter()
    assert await client.loads() == [1]

    session._connection.transport.abort()

    await worker.idle()
    await client.until_loads(0)


async def test_a_client_that_stops_reading_is_dropped(rig, worker):
    client = await rig.gateway(worker, client_stall_timeout_secs=0.2)

    async with client.session.ws_connect(f"{client.url}/v1/realtime", max_msg_size=0) as socket:
        with pytest.raises(ConnectionError):  # noqa: PT012 (it is unknown which echo fills the buffers)
            for _ in range(512):
                await socket.send_bytes(bytes(2**19))

    await client.until_loads(0)


async def test_a_worker_behind_tls_gets_its_own_key(rig, tmp_path):
    authority, root, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "worker.pem"
    authority.cert_pem.write_to_path(root)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    worker = await rig.worker("http", tasks=["realtime"], tls=(pem, pem), api_key="own")
    client = await rig.gateway(ca_cert_paths=(str(root),))
    await client.post("/workers", {"url": worker.url, "api_key": "own"})
    await client.until_statuses("ready")

    async with client.openai.realtime.connect(model="sim") as session:
        assert (await next_event(session))["type"] == "session.created"


@pytest.mark.parametrize(("grace", "kinds"), [(600, []), (0, ["error"])])
async def test_shutdown_closes_an_idle_session(stoppable, worker, grace, kinds):
    client, stop = await stoppable(worker, grace)

    async with client.openai.realtime.connect(model="sim") as session:
        await next_event(session)
        stopping = stop()
        events, close = await rest_of(session)

    await stopping
    assert ([each["type"] for each in events], close.code) == (kinds, 1001)
