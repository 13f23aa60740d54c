"""The official SDK runs tool conversations through a gateway, against a scripted engine."""

import json

import pytest

from tests.formats.chat.rig import TIDE, template, write_agent_model

TOOLS = [{"type": "function", "function": TIDE.definition}]
JSON_CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "PORT"}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=tide>\n<parameter=port>\nPORT\n</parameter>\n</function>\n</tool_call>"
ANALYSIS = "<|channel|>analysis<|message|>Check.<|end|><|start|>assistant<|channel|>"
SCRIPTS = {
    "own": ("<think>Check.</think>" + JSON_CALL, "Noon."),
    "Qwen-Qwen3-0.6B": ("<think>\nCheck.\n</think>\n\n" + JSON_CALL, "<think>\n\n</think>\n\nNoon."),
    "Qwen3.5-4B": ("Check.\n</think>\n\n" + XML_CALL, "\n</think>\n\nNoon."),
    "mistralai-Mistral-Nemo-Instruct-2407": (
        '[TOOL_CALLS][{"name": "tide", "arguments": {"port": "PORT"}}]',
        "Noon.",
    ),
    "openai-gpt-oss-120b": (
        ANALYSIS + 'commentary to=functions.tide <|constrain|>json<|message|>{"port": "PORT"}<|call|>',
        ANALYSIS + "final<|message|>Noon.<|return|>",
    ),
}


async def ask(client, streaming, **fields):
    completions = client.openai.chat.completions
    if not streaming:
        return await completions.create(model="sim", tools=TOOLS, **fields)
    from openai.lib.streaming.chat import ChatCompletionStreamState

    state = ChatCompletionStreamState()
    options = {"stream": True, "stream_options": {"include_usage": True}}
    async for chunk in await completions.create(model="sim", tools=TOOLS, **options, **fields):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
async def test_a_tool_conversation_streaming_and_not(rig, tmp_path, request, name):
    if name == "own":
        source = template(
            each="{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        )
    else:
        source = (request.getfixturevalue("shared_data") / "templates" / f"{name}.jinja").read_text()
    call, answer = SCRIPTS[name]
    worker = await rig.worker(tokenizer=write_agent_model(tmp_path, source))
    client = await rig.gateway(worker)
    for streaming in (False, True):
        messages = [{"role": "user", "content": "When is high tide?"}]
        for port in ("Brest", "Cork"):
            worker.say(call.replace("PORT", port))
            reply = await ask(client, streaming, messages=messages)
            message = reply.choices[0].message
            [made] = message.tool_calls
            assert (reply.choices[0].finish_reason, message.content or None) == ("tool_calls", None)
            assert (made.function.name, json.loads(made.function.arguments)) == ("tide", {"port": port})
            if "Check." in call:
                assert message.reasoning_content == "Check."
                assert reply.usage.completion_tokens_details.reasoning_tokens > 0
            messages += [
                message.to_dict(),
                {"role": "tool", "tool_call_id": made.id, "content": f"{port} 12:04"},
            ]

        worker.say(answer)
        choice = (await ask(client, streaming, messages=messages)).choices[0]
        assert (choice.finish_reason, choice.message.content) == ("stop", "Noon.")
        prompt = worker.calls[-1].prompt
        assert (prompt.count("Brest"), prompt.count("Cork")) == (2, 2)
        assert prompt.count("Check.") == 2 * call.count("Check.")


@pytest.mark.parametrize("streaming", [False, True])
async def test_forced_and_cut_off_calls(rig, tmp_path, streaming):
    messages = [{"role": "user", "content": "When?"}]
    worker = await rig.worker(tokenizer=write_agent_model(tmp_path, template()))
    client = await rig.gateway(worker)

    worker.say('{"port": "Brest"}')
    named = {"type": "function", "function": {"name": "tide"}}
    choice = (await ask(client, streaming, messages=messages, tool_choice=named)).choices[0]
    assert choice.message.tool_calls[0].function.arguments == '{"port": "Brest"}'
    assert json.loads(worker.calls[0].request.sampling_params.json_schema) == TIDE.parameters

    worker.say(JSON_CALL[:-20], "length")  # Field case 3
    choice = (await ask(client, streaming, messages=messages)).choices[0]
    assert choice.finish_reason == "length"

    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "Bad JSON."}
    worker.say("Sorry.")  # Field case 6
    choice = (await ask(client, streaming, messages=[*messages, choice.message.to_dict(), result])).choices[0]
    assert choice.message.content == "Sorry."
