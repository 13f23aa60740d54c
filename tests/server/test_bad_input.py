import gzip
import json
import socket

import pytest

from herder import Gateway, GatewaySettings, SetupError
from tests.server.rig import HELLO

CHAT = "/v1/chat/completions"


def body(**fields):
    return json.dumps({"model": "sim", "messages": HELLO, **fields}).encode()


async def test_each_bad_request_gets_a_4xx_that_names_the_cause(rig, protocol):
    worker = await rig.worker(protocol)
    client = await rig.gateway(worker, max_payload_size=4096)
    cases = [
        (b'{"model": "sim", ', 400, "JSON"),
        (b"", 400, "JSON"),
        (body(temperature="hot"), 400, "temperature"),
        (body(top_p=7), 400, "top_p"),
        (body(messages=[]), 400, "messages"),
        (body(model="other"), 404, "'other'"),
        (body(user="x" * 5000), 413, "4096"),
    ]

    for data, status, cause in cases:
        reply = await client.post(CHAT, data)
        assert (reply.status, cause in reply.data["error"]["message"]) == (status, True), reply.raw
        assert reply.headers["x-smg-error-code"] == reply.data["error"]["code"]
    assert not worker.calls


async def test_the_size_limit_holds_for_chunked_and_compressed_bodies(rig):
    client = await rig.gateway(await rig.worker(), max_payload_size=4096)

    async def chunks():
        for _ in range(5):
            yield b" " * 1000

    chunked = await client.post(CHAT, data=chunks())
    packed = await client.post(
        CHAT, gzip.compress(body(user="x" * 10**6)), headers={"content-encoding": "gzip"}
    )

    assert (chunked.status, packed.status) == (413, 413)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_prompt_over_the_context_length_gives_both_numbers(rig, protocol, stream):
    client = await rig.gateway(await rig.worker(protocol, context_length=64))

    reply = await client.post("/v1/completions", {"prompt": [300] * 99, "stream": stream})

    error = reply.data["error"]
    assert (reply.status, error["code"]) == (400, "context_length_exceeded")
    assert "64" in error["message"]
    assert "99" in error["message"]


async def test_a_long_prompt_goes_to_the_worker_that_has_room(rig):
    short, long = await rig.worker(context_length=64), await rig.worker(context_length=128)
    client = await rig.gateway(short, long, policy="round_robin")

    replies = [
        await client.post("/v1/completions", {"prompt": [300] * 99, "max_tokens": 500}) for _ in range(2)
    ]

    assert [reply.status for reply in replies] == [200, 200]
    assert [call.request.sampling_params.max_tokens for call in long.calls] == [29, 29]
    assert not short.calls


async def test_a_template_that_raises(rig):
    client = await rig.gateway(
        await rig.worker(chat_template="{{ raise_exception('Roles must alternate') }}")
    )

    reply = await client.chat()

    assert (reply.status, "Roles must alternate" in reply.data["error"]["message"]) == (400, True)


async def test_what_the_model_cannot_do_is_a_400(rig):
    client = await rig.gateway(
        await rig.worker(model="text"), await rig.worker(model="vec", embedding_model=True)
    )

    replies = [
        await client.chat(model="vec"),
        await client.post("/v1/embeddings", {"model": "text", "input": "a"}),
        await client.chat(model="text", logit_bias={"99999999": 1}),
    ]

    assert [(reply.status, reply.data["error"]["param"]) for reply in replies] == [
        (400, "model"),
        (400, "model"),
        (400, "logit_bias"),
    ]


async def test_unknown_routes_and_methods(rig):
    client = await rig.gateway()

    missing, wrong = await client.post("/chat/completions", {}), await client.get(CHAT)

    assert (missing.status, missing.data["error"]["code"]) == (404, "unknown_url")
    assert CHAT in missing.data["error"]["message"]
    assert (wrong.status, wrong.headers["allow"]) == (405, "POST")


async def test_a_body_that_stops_coming(rig):
    client = await rig.gateway(client_stall_timeout_secs=0.1)
    reader, writer = await client.open_raw(CHAT, {})
    await reader.readuntil(b"}}")

    writer.write(b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 9\r\n\r\n{")

    assert b"408" in await reader.readline()
    writer.close()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"worker_urls": ("ftp://host:1",)}, "ftp://host:1"),
        ({"model_alias": ("nick",)}, "nick"),
        ({"ca_cert_paths": ("/no/such.pem",)}, "/no/such.pem"),
        ({"tokenizer_path": "/no/such/folder"}, "/no/such/folder"),
    ],
)
async def test_bad_settings_are_named(rig, settings, cause):
    with pytest.raises(SetupError, match=cause):
        await rig.gateway(**settings)


async def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(SetupError, match=f"{port}: address already in use. --prometheus-port"):
            await Gateway(GatewaySettings(port=0, prometheus_port=port)).__aenter__()
