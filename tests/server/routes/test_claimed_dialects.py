"""Whatever dialect a kind of worker claims, the gateway can ask it for."""

import json

import pytest

from herder.engines.http.reports import CAPABILITIES
from herder.engines.providers import PROVIDERS
from tests.server.rig import HELLO

BODIES = {
    "chat": ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 2}),
    "messages": ("/v1/messages", {"messages": HELLO, "max_tokens": 2}),
    "completions": ("/v1/completions", {"prompt": "a", "max_tokens": 2}),
    "generate": ("/generate", {"text": "a", "sampling_params": {"max_new_tokens": 2}}),
    "embeddings": ("/v1/embeddings", {"input": "a"}),
    "rerank": ("/v1/rerank", {"query": "a", "documents": ["a"]}),
    "classify": ("/v1/classify", {"input": "a"}),
}
TASKS = ("rerank", "classify", "transcribe", "realtime")


async def ask(client, dialect):
    if dialect == "transcriptions":
        assert (await client.openai.audio.transcriptions.create(model="sim", file=b"one")).text == "one"
    elif dialect == "realtime":
        async with client.openai.realtime.connect(model="sim") as session:
            assert json.loads(await session.recv_bytes())["type"] == "session.created"
    else:
        path, body = BODIES[dialect]
        reply = await client.post(path, body | {"model": "sim"})
        assert reply.status == 200, (dialect, reply.raw)


@pytest.mark.parametrize("runtime", CAPABILITIES)
async def test_an_engine_serves_what_it_claims(rig, runtime):
    client = await rig.gateway(await rig.worker("http", runtime=runtime, tasks=TASKS))

    for dialect in CAPABILITIES[runtime].dialects:
        await ask(client, dialect)


@pytest.mark.parametrize("backend", PROVIDERS)
async def test_a_provider_serves_what_it_claims_to_those_with_its_key(rig, backend):
    provider = await rig.gateway(await rig.worker("http", tasks=TASKS), api_key="theirs")
    client = await rig.gateway(provider.url, backend=backend, provider_api_key="theirs")

    for dialect in PROVIDERS[backend]._capabilities.dialects:
        await ask(client, dialect)
