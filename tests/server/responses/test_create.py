"""Creating responses, streamed and not."""

import json

import pytest

from tests.server.responses.agent import RESPONSES, WEATHER, create, post, start, text_of
from tests.server.tool_model import call_text

both_modes = pytest.mark.parametrize("stream", [False, True])


@both_modes
async def test_a_plain_answer(rig, stream):
    worker, client = await start(rig)
    worker.say("Hi there, 값🧪")

    response = await create(client, {"x-request-id": "mine"}, instructions="Be brief.", stream=stream)

    assert (response["status"], text_of(response)) == ("completed", "Hi there, 값🧪")
    assert "system\nBe brief.<|im_end|>\n<|im_start|>user\nhello<" in worker.calls[0].prompt
    assert len(response["id"]) == len("resp_") + 32
    assert (await client.get(f"{RESPONSES}/{response['id']}")).data == response
    assert await client.metric("smg_router_requests_total", endpoint="responses") == 1


@both_modes
async def test_a_chain_inherits_items_but_not_instructions(rig, stream):
    worker, client = await start(rig)
    worker.say("<think>\nlook it up\n</think>\n\n" + call_text("weather", city="Oslo"))
    first = await create(client, instructions="OLD", tools=[WEATHER], stream=stream)
    thought, call = first["output"]
    worker.say("Cold.")

    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "-3"}
    second = await create(client, previous_response_id=first["id"], input=[result], tools=[WEATHER])

    assert (thought["content"][0]["text"].strip(), json.loads(call["arguments"])) == (
        "look it up",
        {"city": "Oslo"},
    )
    prompt = worker.calls[1].prompt
    places = [prompt.index(text) for text in ("user\nhello", "look it up", '"Oslo"', "tool\n-3")]
    assert (places, "OLD" in prompt, prompt.count("<|im_start|>assistant")) == (sorted(places), False, 2)
    assert (second["previous_response_id"], text_of(second)) == (first["id"], "Cold.")


@both_modes
async def test_a_call_cut_off_by_the_limit_is_incomplete(rig, stream):  # Field case 3
    worker, client = await start(rig)
    worker.say('<tool_call>{"name":"write","arguments":{"path":"a.py","body":"def f(', "length")

    response = await create(client, tools=[{"type": "function", "name": "write"}], stream=stream)
    await create(client, previous_response_id=response["id"], input="go on")

    assert (response["status"], response["incomplete_details"]) == (
        "incomplete",
        {"reason": "max_output_tokens"},
    )
    assert [(item["type"], item["status"]) for item in response["output"]] == [
        ("function_call", "incomplete")
    ]
    assert "<tool_call>" not in worker.calls[1].prompt


async def test_replayed_items_need_no_id_or_status(rig):  # Field case 15
    worker, client = await start(rig)
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "b"}]}

    response = await create(
        client, input=[{"role": "user", "content": "a"}, said, {"role": "user", "content": "c"}]
    )

    assert (
        "user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n<|im_start|>user\nc<"
        in worker.calls[0].prompt
    )
    listed = (await client.get(f"{RESPONSES}/{response['id']}/input_items")).data["data"]
    assert [(item["id"][:4], item["status"]) for item in listed] == [("msg_", "completed")] * 3


@both_modes
async def test_namespaces_and_custom_tools_are_flattened_and_restored(rig, stream):  # Field case 16
    worker, client = await start(rig)
    listing = {"type": "function", "name": "list", "parameters": {"type": "object"}}
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    tools = [
        {"type": "namespace", "name": "repo", "description": "d", "tools": [listing]},
        {"type": "custom", "name": "apply_patch", "format": grammar},
    ]
    calls = call_text("repo__list") + call_text("apply_patch", input='*** Begin\n\t"é🧪"\n')
    worker.say(calls)

    first = await create(client, tools=tools, stream=stream, store=False)
    function, custom = first["output"]
    outputs = [
        {"type": "function_call_output", "call_id": function["call_id"], "output": "a.py"},
        {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "patched"},
    ]
    await create(client, tools=tools, input=[{"role": "user", "content": "go"}, function, custom, *outputs])

    assert (function["type"], function["namespace"], function["name"]) == ("function_call", "repo", "list")
    assert (custom["type"], custom["input"]) == ("custom_tool_call", '*** Begin\n\t"é🧪"\n')
    assert '"repo__list"' in worker.calls[0].prompt
    assert "start: PATCH" in worker.calls[0].prompt
    assert call_text("repo__list") + '<tool_call>\n{"name": "apply_patch", "arguments": {"input": "***' in (
        worker.calls[1].prompt
    )


@both_modes
async def test_cached_tokens_are_part_of_the_input(rig, stream):  # Field case 22
    worker, client = await start(rig)
    worker.say("<think>\nhm\n</think>\n\nYes", cached_tokens=896)

    usage = (await create(client, input="word " * 1000, stream=stream))["usage"]

    call = worker.calls[0]
    assert (usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"]) == (
        len(call.prompt_ids),
        896,
    )
    assert (usage["output_tokens"], usage["total_tokens"]) == (
        len(call.sent),
        len(call.prompt_ids) + len(call.sent),
    )
    assert 0 < usage["output_tokens_details"]["reasoning_tokens"] < usage["output_tokens"]


async def test_packed_reasoning_comes_back_with_nothing_stored(rig):
    worker, client = await start(rig, history_backend="none")
    worker.say("<think>\nsecret plan\n</think>\n\nOK")
    first = await create(client, store=False, include=["reasoning.encrypted_content"], stream=True)
    thought, answer = first["output"]

    replayed = {"type": "reasoning", "summary": [], "encrypted_content": thought["encrypted_content"]}
    foreign = {"type": "reasoning", "summary": [], "encrypted_content": "gAAAAAB"}
    await create(client, store=False, input=["hello", foreign, replayed, answer, "more"])

    assert "assistant\n<think>\nsecret plan" in worker.calls[1].prompt


@both_modes
async def test_logprobs(rig, stream):
    worker, client = await start(rig)

    response = await create(client, top_logprobs=2, max_output_tokens=4, stream=stream)

    logprobs = response["output"][0]["content"][0]["logprobs"]
    assert b"".join(bytes(entry["bytes"]) for entry in logprobs).decode() == text_of(response)
    assert [len(entry["top_logprobs"]) for entry in logprobs] == [2] * len(worker.calls[0].sent)


async def test_a_reference_stands_for_a_stored_item(rig):
    worker, client = await start(rig)
    worker.say("Remember this")
    reference = {"type": "item_reference", "id": (await create(client))["output"][0]["id"]}

    await create(client, input=["hello", reference, "again"])
    unknown = await post(client, input=[{"type": "item_reference", "id": "msg_none"}])

    assert "assistant\nRemember this<" in worker.calls[1].prompt
    assert (unknown.status, unknown.data["error"]["param"]) == (404, "input")


async def test_the_token_count_is_that_of_the_prompt(rig):
    worker, client = await start(rig)
    body = {"previous_response_id": (await create(client))["id"], "input": "more", "tools": [WEATHER]}

    counted = await client.post(f"{RESPONSES}/input_tokens", body)
    await create(client, **body)

    assert counted.data == {
        "object": "response.input_tokens",
        "input_tokens": len(worker.calls[1].prompt_ids),
    }


async def test_truncation_drops_the_oldest_turns(rig):
    worker, client = await start(rig, context_length=1000)
    turns = [
        item
        for n in range(40)
        for item in (
            f"question {n}?",
            {"type": "function_call", "call_id": f"c{n}", "name": "weather", "arguments": "{}"},
            {"type": "function_call_output", "call_id": f"c{n}", "output": f"result {n}."},
        )
    ]
    body = {"instructions": "RULES", "input": turns, "max_output_tokens": 100}

    refused = await post(client, **body)
    response = await create(client, **body, truncation="auto")
    counted = await client.post(f"{RESPONSES}/input_tokens", body | {"truncation": "auto"})

    assert (refused.status, refused.data["error"]["code"]) == (400, "context_length_exceeded")
    assert refused.data["error"]["param"] == "input"
    prompt = worker.calls[0].prompt
    kept = [n for n in range(40) if f"question {n}?" in prompt]
    assert kept == list(range(kept[0], 40)) == [n for n in range(40) if f"result {n}." in prompt]
    assert "RULES" in prompt
    assert 750 < counted.data["input_tokens"] == response["usage"]["input_tokens"] <= 900
