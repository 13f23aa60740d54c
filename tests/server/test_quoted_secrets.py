"""An upstream's errors may quote its key and its address, which clients must not learn."""

import json

import pytest
from aiohttp import web
from websockets.exceptions import InvalidStatus

from herder.engines.redaction import Secrets
from herder.engines.urls import parse_worker_url
from tests.server.rig import HELLO, eventually

KEY = "sk-SECRET-123"
MASKED = "Incorrect key *** at http://***/x"
CHAT = {"model": "sim", "messages": HELLO, "max_tokens": 2}
BODIES = {"/v1/chat/completions": CHAT, "/v1/messages": CHAT, "/v1/responses": {"model": "sim", "input": "a"}}


class Upstream:
    """Refuses everything in the manner of `how`, but lists a model."""

    how, lists = "status", True

    async def handle(self, request):
        error = {"type": "error", "error": {"message": f"Incorrect key {KEY} at http://{request.host}/x"}}
        if request.path == "/v1/models" and self.lists:
            return web.json_response({"data": [{"id": "sim"}]})
        if self.how == "status":
            return web.json_response(error, status=401)
        if self.how == "session":
            socket = web.WebSocketResponse()
            await socket.prepare(request)
            await socket.send_json(error)
            await socket.close(code=3000, message=error["error"]["message"])
            return socket
        stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await stream.prepare(request)
        await stream.write(b'data: {"choices": [{"delta": {"content": "a"}, "finish_reason": null}]}\n\n')
        await eventually(lambda: self.how == "event")
        await stream.write(b"data: %b\n\n" % json.dumps(error).encode())
        return stream


@pytest.fixture
async def upstream(rig):
    upstream = Upstream()
    upstream.url = await rig.serve(web.route("*", "/{any:.*}", upstream.handle))
    return upstream


@pytest.fixture
async def client(rig, upstream):
    return await rig.gateway(upstream, backend="openai", provider_api_key=KEY)


async def test_in_a_refusal(client):
    replies = [await client.post(path, body) for path, body in BODIES.items()]

    assert [(each.status, each.data["error"]["message"]) for each in replies] == [(401, MASKED)] * 3


async def test_in_a_refusal_to_count_tokens(rig, upstream):
    client = await rig.gateway(upstream, backend="anthropic", provider_api_key=KEY)

    reply = await client.post("/v1/messages/count_tokens", {"model": "sim", "messages": HELLO})

    assert (reply.status, reply.data["error"]["message"]) == (401, MASKED)


@pytest.mark.parametrize("path", BODIES)
async def test_in_an_error_event(client, upstream, path):
    upstream.how = "held"

    async with client.session.post(client.url + path, json=BODIES[path] | {"stream": True}) as reply:
        upstream.how = "event"
        text = await reply.text()

    assert (MASKED in text, KEY in text) == (True, False)


async def test_in_a_realtime_session(client, upstream):
    url = f"{client.url}/v1/realtime?model=sim"
    with pytest.raises(InvalidStatus) as refused:
        await client.openai.realtime.connect(model="sim").enter()
    upstream.how = "session"

    async with client.session.ws_connect(url) as socket:
        event, close = await socket.receive_json(), await socket.receive()

    refusal = json.loads(refused.value.response.body)
    assert [refusal["error"]["message"], event["error"]["message"], close.extra] == [MASKED] * 3


@pytest.mark.parametrize("provider", ["openai", None])
async def test_in_the_problem_of_a_worker_that_cannot_be_listed(rig, upstream, provider):
    upstream.lists = False
    client = await rig.gateway()

    await client.post("/workers", {"url": upstream.url, "provider": provider, "api_key": KEY})

    async def problem():
        listed = (await client.get("/workers")).raw
        return "Incorrect key" in listed and listed

    assert MASKED in await eventually(problem)


@pytest.mark.parametrize(
    ("url", "key", "text", "masked"),
    [
        ("http://worker:80", "took", "The worker at worker:80 took it", "The worker at *** took it"),
        ("http://worker", None, "See http://worker/x", "See http://***/x"),
        (
            "http://10.0.0.1/a/v1",
            "",
            "10.0.0.1/a, not 10.0.0.12 or 10.0.0.1:809",
            "***, not 10.0.0.12 or 10.0.0.1:809",
        ),
        ("http://[fd00::1]:8", KEY, f"[FD00::1]:8 got Bearer%20{KEY}", "*** got Bearer%20***"),
    ],
)
def test_ordinary_words_stay(url, key, text, masked):
    assert Secrets(parse_worker_url(url), key).masked(text) == masked


def test_an_answer_whose_error_is_null_stays():
    answer = json.dumps({"error": None, "text": 'Open http://127.0.0.1:8, or log "error"'}).encode()

    assert Secrets(parse_worker_url("http://127.0.0.1:8"), KEY).masked_event(answer) == answer
