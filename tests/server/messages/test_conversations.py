"""The official SDK against scripted workers, on the token lane and the translate lane."""

import json

import anthropic
import pytest

from herder.sim.vocabulary import random_text
from tests.server.messages.agent import HELLO, PATH, READ, SCHEMA, create, say_calls, sdk
from tests.server.tool_model import TEMPLATE

pytestmark = pytest.mark.slow

streaming = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture
async def worker(rig, protocol):
    return await rig.worker(protocol, chat_template=TEMPLATE)


@pytest.fixture
async def claude(rig, worker):
    return sdk(rig, await rig.gateway(worker))


@streaming
async def test_a_tool_conversation(worker, claude, stream):
    say_calls(worker, "two files", "Reading.", "a.py", "b.py")
    messages = list(HELLO["messages"])
    first = await create(claude, stream, messages=messages, tools=[READ], system="Be brief.")

    thought, text, *calls = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("two files", "Reading.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("read", {"path": p}) for p in ("a.py", "b.py")]
    assert thought.signature
    assert calls[0].id != calls[1].id

    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": [{"type": "text", "text": "x = 1"}]},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": "no such file", "is_error": True},
        {"type": "text", "text": "go on"},
    ]
    messages += [first.to_param(), {"role": "user", "content": results}]
    worker.say("x is 1.")
    second = await create(claude, stream, messages=messages, tools=[READ], system="Be brief.")

    assert ([block.text for block in second.content], second.stop_reason) == (["x is 1."], "end_turn")
    before, after = (call.prompt for call in worker.calls)
    assert after.startswith(before + "<think>\ntwo files\n</think>\n\nReading.<tool_call>")
    assert after.endswith(
        "tool\nx = 1<|im_end|>\n<|im_start|>tool\nError: no such file<|im_end|>\n"
        "<|im_start|>user\ngo on<|im_end|>\n<|im_start|>assistant\n"
    )


@streaming
async def test_a_call_that_is_cut_off_is_max_tokens(worker, claude, stream):  # Field case 3
    cut = '{"path":"a.py","body":"def f('
    call = {"index": 0, "id": "c", "function": {"name": "read", "arguments": cut}}
    said = '<tool_call>{"name":"read","arguments":' + cut
    worker.say(said if worker.protocol == "grpc" else [{"tool_calls": [call]}], "length")

    assert (await create(claude, stream, tools=[READ])).stop_reason == "max_tokens"


@streaming
async def test_a_stop_sequence_is_named(worker, claude, stream):
    worker.say("one; two")

    message = await create(claude, stream, stop_sequences=["|", ";"])

    assert (message.content[0].text, message.stop_reason) == ("one", "stop_sequence")
    assert message.stop_sequence == ";"


@streaming
async def test_cached_tokens_are_not_input_tokens(worker, claude, stream):  # Field case 22
    worker.say("ok", cached_tokens=896)

    usage = (await create(claude, stream, messages=[{"role": "user", "content": random_text(990)}])).usage

    assert (usage.cache_read_input_tokens, usage.cache_creation_input_tokens) == (896, 0)
    assert usage.input_tokens == len(worker.calls[0].prompt_ids) - 896


@streaming
async def test_an_omitted_thought_returns_in_its_signature(worker, claude, stream):
    say_calls(worker, "sécret", "Reading.", "a.py")
    options = {"tools": [READ], "thinking": {"type": "adaptive", "display": "omitted"}}
    first = await create(claude, stream, **options)
    result = {"type": "tool_result", "tool_use_id": first.content[-1].id}

    messages = [*HELLO["messages"], first.to_param(), {"role": "user", "content": [result]}]
    await create(claude, stream, messages=messages, **options)

    assert first.content[0].thinking == ""
    assert "<think>\nsécret\n</think>" in worker.calls[1].prompt


async def test_half_a_surrogate_pair_in_a_call_is_no_failure(worker, claude, protocol):
    say_calls(worker, "hm", "Reading.", "a\ud83d")

    message = await create(claude, False, tools=[READ])

    expected = ({"path": "a\ufffd"}, "tool_use") if protocol == "grpc" else ({}, "max_tokens")
    assert (message.content[-1].input, message.stop_reason) == expected


async def test_thinking_reaches_the_templates_switch(worker, claude):
    await create(claude, False, thinking={"type": "disabled"})
    await create(claude, False, thinking={"type": "enabled", "budget_tokens": 1024})

    assert [call.prompt.endswith("<think></think>") for call in worker.calls] == [True, False]


async def test_a_prefill_is_continued(rig):
    worker = await rig.worker(chat_template=TEMPLATE)
    worker.say(" is 4")
    messages = [*HELLO["messages"], {"role": "assistant", "content": "The sum"}]

    message = await create(sdk(rig, await rig.gateway(worker)), False, messages=messages)

    assert (message.content[0].text, worker.calls[0].prompt[-17:]) == (" is 4", "assistant\nThe sum")


async def test_a_schema_reaches_the_worker(worker, claude):
    await create(claude, False, output_config={"format": {"type": "json_schema", "schema": SCHEMA}})

    sent = worker.calls[0].request
    if worker.protocol == "grpc":
        assert json.loads(sent.sampling_params.json_schema) == SCHEMA
    else:
        assert sent["response_format"]["json_schema"]["schema"] == SCHEMA


async def test_counted_tokens_are_the_prompts(worker, claude):
    fields = {"model": "sim", "messages": HELLO["messages"], "system": "Be brief.", "tools": [READ]}

    counted = await claude.beta.messages.count_tokens(**fields)
    await claude.beta.messages.create(**fields, max_tokens=2, betas=["some-beta"])

    assert counted.input_tokens == len(worker.calls[-1].prompt_ids)


async def test_a_long_prompt_is_refused_in_the_words_that_claude_code_reads(rig, protocol):
    claude = sdk(rig, await rig.gateway(await rig.worker(protocol, context_length=100)))

    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 2\d\d tokens > 100 maximum"):
        await create(claude, True, max_tokens=5, messages=[{"role": "user", "content": random_text(200)}])


@pytest.mark.parametrize("max_tokens", [90, 32000])
async def test_a_limit_beyond_the_context_is_no_error(rig, protocol, max_tokens):
    worker = await rig.worker(protocol, context_length=100)
    worker.respond(lambda call: "fits")

    message = await create(sdk(rig, await rig.gateway(worker)), True, max_tokens=max_tokens)

    assert message.content[0].text == "fits"


async def test_errors_have_anthropics_shape(rig, worker):
    client = await rig.gateway(worker, api_key="key")
    key = {"x-api-key": "key"}
    search = {"type": "web_search_20250305", "name": "web_search"}

    for headers, fields, status, kind, named in [
        ({}, {}, 401, "authentication_error", "API key"),
        (key, {"model": "other"}, 404, "not_found_error", "other"),
        (key, {"max_tokens": None}, 400, "invalid_request_error", "max_tokens"),
        (key, {"tools": [search]}, 400, "invalid_request_error", "web_search_20250305"),
    ]:
        reply = await client.post(PATH, HELLO | fields, headers=headers)
        assert (reply.status, reply.data["type"], reply.data["error"]["type"]) == (status, "error", kind)
        assert named in reply.data["error"]["message"]
    assert not worker.calls
