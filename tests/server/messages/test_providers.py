"""Providers as upstreams. A second gateway, or a hand-written server, plays the provider on loopback."""

import json

import openai
import pytest
from aiohttp import web

from tests.api.responses.legality import parse_stream
from tests.server.messages.agent import HELLO, PATH, READ, SCHEMA, create, say_calls, sdk
from tests.server.rig import events_of, eventually
from tests.server.tool_model import TEMPLATE

pytestmark = pytest.mark.slow

backends = pytest.mark.parametrize("backend", ["openai", "anthropic"])
FUNCTION = {"name": "read", "description": "Reads a file", "parameters": SCHEMA}


async def over_messages(rig, client, stream):
    claude, messages = sdk(rig, client), list(HELLO["messages"])
    first = await create(claude, stream, messages=messages, tools=[READ])
    call = first.content[-1]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "x = 1"}
    messages += [first.to_param(), {"role": "user", "content": [result]}]
    last = await create(claude, stream, messages=messages, tools=[READ])
    return call.input, last.content[0].text, last.usage.cache_read_input_tokens


async def over_chat(rig, client, stream):
    async def ask(messages):
        fields = {"model": "sim", "messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}
        if not stream:
            return await client.openai.chat.completions.create(**fields)
        async with client.openai.chat.completions.stream(
            **fields, stream_options={"include_usage": True}
        ) as s:
            return await s.get_final_completion()

    first = (await ask(HELLO["messages"])).choices[0].message
    (call,) = first.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "x = 1"}
    last = await ask([*HELLO["messages"], first.to_dict(), result])
    cached = last.usage.prompt_tokens_details.cached_tokens
    return json.loads(call.function.arguments), last.choices[0].message.content, cached


async def over_responses(rig, client, stream):
    async def ask(items):
        fields = {"model": "sim", "input": items, "tools": [{"type": "function", **FUNCTION}], "store": False}
        if not stream:
            return await client.openai.responses.create(**fields)
        async with client.openai.responses.stream(**fields) as events:
            return await events.get_final_response()

    first = (await ask(HELLO["messages"])).output
    result = {"type": "function_call_output", "call_id": first[-1].call_id, "output": "x = 1"}
    last = await ask([*HELLO["messages"], *first, result])
    return json.loads(first[-1].arguments), last.output_text, last.usage.input_tokens_details.cached_tokens


@backends
async def test_each_dialect_works_over_each_provider(rig, backend):
    worker = await rig.worker(chat_template=TEMPLATE)
    client = await rig.gateway((await rig.gateway(worker)).url, backend=backend)

    for converse in (over_messages, over_chat, over_responses):
        for stream in (False, True):
            say_calls(worker, "hm", "Reading.", "a.py")
            worker.say("x is 1.", cached_tokens=16)

            assert await converse(rig, client, stream) == ({"path": "a.py"}, "x is 1.", 16)
            assert "</tool_call><|im_end|>\n<|im_start|>tool\nx = 1" in worker.calls[-1].prompt


async def test_what_anthropic_cannot_do_is_refused_by_name(rig):
    worker = await rig.worker()
    client = await rig.gateway((await rig.gateway(worker)).url, backend="anthropic")

    with pytest.raises(openai.BadRequestError, match="plain prompts"):
        await client.openai.completions.create(model="sim", prompt="a")
    with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
        await client.openai.embeddings.create(model="sim", input="a")
    with pytest.raises(openai.BadRequestError, match="seed"):
        await client.openai.chat.completions.create(**HELLO, seed=1)
    assert not worker.calls


async def test_anthropic_counts_tokens_and_openai_cannot(rig):
    provider = await rig.gateway(await rig.worker())
    body = {"model": "sim", "messages": HELLO["messages"]}
    counted = (await provider.post(f"{PATH}/count_tokens", body)).data["input_tokens"]

    client = await rig.gateway(provider.url, backend="anthropic")
    assert (await client.post(f"{PATH}/count_tokens", body)).data == {"input_tokens": counted}
    assert (
        await client.openai.responses.input_tokens.count(model="sim", input="hello")
    ).input_tokens == counted

    refusal = await (await rig.gateway(provider.url, backend="openai")).post(f"{PATH}/count_tokens", body)
    assert (refusal.status, "cannot count" in refusal.data["error"]["message"]) == (400, True)


def event(kind, **fields):
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


MESSAGE = {"id": "m", "type": "message", "role": "assistant", "model": "big", "content": []}
OPENING = (
    event("message_start", message=MESSAGE | {"usage": {"input_tokens": 3, "output_tokens": 1}})
    + event("content_block_start", index=0, content_block={"type": "text", "text": ""})
    + event("content_block_delta", index=0, delta={"type": "text_delta", "text": "Hi"})
)
WHOLE = (
    OPENING
    + event("content_block_stop", index=0)
    + event("message_delta", delta={"stop_reason": "end_turn"}, usage={"output_tokens": 2})
    + event("message_stop")
)
OVERLOADED = event("error", error={"type": "overloaded_error", "message": "Overloaded"})
BIG = HELLO | {"model": "big", "stream": True}


class Provider:
    """Lists its model to callers with a key, and streams `replies` in turn, then `WHOLE`."""

    def __init__(self):
        self.seen, self.replies = [], []

    async def handle(self, request):
        self.seen.append((request.path, request.headers, await request.read()))
        if request.method == "POST":
            reply = self.replies.pop(0) if self.replies else WHOLE
            return web.Response(text=reply, content_type="text/event-stream")
        if "x-api-key" in request.headers or "authorization" in request.headers:
            return web.json_response({"data": [{"id": "big"}]})
        return web.json_response({"error": {"message": "No key"}}, status=401)

    def last(self, *names):
        return [self.seen[-1][1].get(name) for name in names]


@pytest.fixture
async def provider(rig):
    provider = Provider()
    provider.url = await rig.serve(web.route("*", "/{any:.*}", provider.handle))
    return provider


async def test_messages_is_relayed_to_anthropic_as_bytes(rig, provider):
    client = await rig.gateway(provider.url, backend="anthropic", api_key="ours", provider_api_key="theirs")
    body = json.dumps(BIG | {"container": "c", "future": {"a": 1}}, indent=1).encode()
    headers = [("x-api-key", "ours"), ("anthropic-beta", "a"), ("anthropic-beta", "b")]

    reply = await client.post(f"{PATH}?beta=true", body, headers=headers)

    assert (reply.raw, provider.seen[-1][2]) == (WHOLE, body)
    sent = provider.last("x-api-key", "authorization", "anthropic-version", "anthropic-beta")
    assert sent == ["theirs", None, "2023-06-01", "a,b"]
    assert await client.metric("smg_router_tokens_total", token_type="output") == 2


@backends
async def test_a_provider_with_no_key_gets_any_model_and_the_clients_key(rig, provider, backend):
    client = await rig.gateway(
        provider.url, backend=backend, model_alias=("fast=small",), disable_retries=True
    )
    header, value = ("x-api-key", "mine") if backend == "anthropic" else ("authorization", "Bearer mine")

    for headers in ({"x-api-key": "mine"}, {"authorization": "Bearer mine"}):
        for asked, sent in (("new", "new"), ("fast", "small")):
            await client.post(PATH, BIG | {"model": asked}, headers=headers)
            assert (provider.last(header), json.loads(provider.seen[-1][2])["model"]) == ([value], sent)

    assert (await client.get("/v1/models")).data["data"] == []
    assert (await client.post(PATH, BIG | {"model": None})).status == 400


async def test_the_gateways_keys_never_reach_a_provider_that_was_added(rig, provider):
    client, key = await rig.gateway(api_key="ours", provider_api_key="another's"), {"x-api-key": "ours"}
    await client.post("/workers", {"url": provider.url, "provider": "Anthropic"}, headers=key)
    await client.until_statuses("ready", headers=key)

    reply = await client.post(PATH, BIG, headers=key | {"authorization": "Bearer ours"})

    assert reply.raw == WHOLE
    assert not any("x-api-key" in sent or "authorization" in sent for _, sent, _ in provider.seen)


async def test_a_name_that_two_providers_might_have_goes_to_neither(rig, provider):
    client = await rig.gateway(provider.url, f"{provider.url}/other", backend="anthropic")

    assert (await client.post(PATH, BIG)).status == 404
    assert all(path.endswith("/models") for path, _, _ in provider.seen)


async def test_a_provider_is_asked_for_its_models_once_and_never_polled(rig, provider):
    client = await rig.gateway(health_check_interval_secs=0.01, load_monitor_interval=0.01)
    spec = {"url": f"{provider.url}/v1beta/openai", "runtime_type": "external", "api_key": "theirs"}
    await client.post("/workers", spec)

    async def checked_often():
        return await client.metric("smg_worker_health_checks_total") > 3

    await eventually(checked_often)

    assert [path for path, _, _ in provider.seen] == ["/v1beta/openai/models"]
    assert [model["id"] for model in (await client.get("/v1/models")).data["data"]] == ["big"]
    assert (await client.post(PATH, BIG | {"model": "other"})).status == 404


@pytest.mark.parametrize("path", [PATH, "/v1/chat/completions"])
async def test_anthropics_failures_are_retried_until_output_and_then_reported(rig, provider, path):
    client = await rig.gateway(provider.url, backend="anthropic", retry_initial_backoff_ms=1)
    provider.replies += [OVERLOADED, WHOLE, OPENING + event("message_stop")]
    provider.replies += [OPENING + OVERLOADED] * 5
    read = parse_stream if path == PATH else events_of

    retried, cut = [read((await client.post(path, BIG)).raw) for _ in range(2)]
    failed = (await client.post(path, BIG)).raw

    assert retried[-1] in ("[DONE]", {"type": "message_stop"})
    assert "without a finish reason" in cut[-1]["error"]["message"]
    assert {"type": "message_stop"} not in cut
    assert ("Overloaded" in failed, "[DONE]" in failed) == (True, False)
