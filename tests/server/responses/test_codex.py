"""Requests in the shape that Codex sends: nothing stored, and the whole history each time."""

import pydantic
import pytest
from openai.types.responses import ResponseOutputItem

from tests.agent.rig import final_of
from tests.api.responses.legality import parse_stream
from tests.formats.chat.rig import HARMONY, write_agent_model
from tests.server.responses.agent import WEATHER, create, post, start, text_of
from tests.server.tool_model import call_text

PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "description": "Edits files.",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
SEARCH = {
    "type": "tool_search",
    "execution": "client",
    "description": "Finds tools.",
    "parameters": {"type": "object", "properties": {"query": {"type": "string"}}},
}
SKY = {"type": "namespace", "name": "sky", "description": "d", "tools": [WEATHER | {"defer_loading": True}]}
FIELDS = {
    "instructions": "You write code.",
    "tools": [PATCH, SEARCH, {"type": "web_search", "external_web_access": False}],
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "reasoning": {"effort": "xhigh", "summary": "auto"},
    "store": False,
    "stream": True,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "thread-1",
    "text": {"verbosity": "low"},
    "client_metadata": {"x-codex-installation-id": "1"},
}


def said(role, text):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


def found(call, *tools):
    return {"type": "tool_search_output", "call_id": call["call_id"], "execution": "client", "tools": tools}


def say_call(worker, name, arguments):
    if worker.protocol == "grpc":
        return worker.say(call_text(name, **arguments))
    call = {"index": 0, "id": f"call_{name}", "function": {"name": name, "arguments": arguments}}
    return worker.say([{"tool_calls": [call]}], "tool_calls")


@pytest.mark.slow
async def test_a_run_that_finds_a_tool_calls_it_and_edits(rig, protocol):
    worker, client = await start(rig, protocol=protocol)
    extra = {"type": "additional_tools", "role": "developer", "tools": [WEATHER | {"name": "exec"}]}
    history = [
        extra,
        said("developer", "Sandboxed."),
        said("user", "Rules."),
        said("user", "Note the weather."),
    ]

    async def step(name, **arguments):
        say_call(worker, name, arguments)
        response = final_of(parse_stream((await post(client, input=history, **FIELDS)).raw))
        assert [tool["type"] for tool in response["tools"]] == ["custom", "tool_search"]
        (call,) = response["output"]
        pydantic.TypeAdapter(ResponseOutputItem).validate_python(call)
        history.append({key: value for key, value in call.items() if key not in ("id", "status")})
        return call

    search = await step("tool_search", query="rain")
    history.append(found(search, SKY, PATCH))
    weather = await step("sky__weather", city="Oslo")
    history.append({"type": "function_call_output", "call_id": weather["call_id"], "output": "wet"})
    history.append(said("developer", "Approved."))  # Field case 19
    patch = await step("apply_patch", input="+wet\n")

    assert (search["type"], search["execution"]) == ("tool_search_call", "client")
    assert (search["arguments"], patch["input"]) == ({"query": "rain"}, "+wet\n")
    assert (weather["namespace"], weather["name"]) == ("sky", "weather")
    first, second, third = (call.prompt for call in worker.calls)
    assert ['"exec"' in first, "sky__weather" in first, "web_search" in first] == [True, False, False]
    assert (second.count('"sky__weather"'), second.count('"apply_patch"')) == (1, 1)
    assert "now available: sky__weather, apply_patch" in second
    assert third.startswith(second)
    assert "Approved." in third


async def test_found_tools_last_along_a_chain(rig):
    worker, client = await start(rig)
    worker.say(call_text("tool_search", query="rain"))
    first = await create(client, tools=[SEARCH])
    second = await create(client, previous_response_id=first["id"], input=[found(first["output"][0], SKY)])
    worker.say(call_text("weather", city="Oslo"))

    third = await create(client, previous_response_id=second["id"])

    assert (third["output"][0]["namespace"], third["output"][0]["name"]) == ("sky", "weather")
    assert worker.calls[2].prompt.startswith(worker.calls[1].prompt)


@pytest.mark.slow
@pytest.mark.parametrize("published", [False, True])
async def test_namespaces_and_custom_tools_on_gpt_oss(rig, tmp_path, request, published):  # Field case 16
    source = HARMONY + "{# <|constrain|><|return|> #}"
    if published:
        source = (request.getfixturevalue("shared_data") / "templates/openai-gpt-oss-120b.jinja").read_text()
    worker = await rig.worker(tokenizer=write_agent_model(tmp_path, source))
    client = await rig.gateway(worker, history_backend="memory")
    history, calls = [said("developer", "Sandboxed."), said("user", "Go.")], []

    for name, arguments in [("sky__weather", '{"city":"Oslo"}'), ("apply_patch", '{"input":"+wet"}')]:
        worker.say(
            f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}<|call|>"
        )
        (call,) = (await create(client, input=history, **FIELDS | {"tools": [SKY, PATCH]}))["output"]
        history += [call, {"type": call["type"] + "_output", "call_id": call["call_id"], "output": "ok"}]
        calls.append(call)

    assert (calls[0]["namespace"], calls[0]["name"], calls[1]["input"]) == ("sky", "weather", "+wet")
    assert "to=functions.sky__weather" in worker.calls[1].prompt


@pytest.mark.slow
async def test_a_malformed_call_in_the_history_ends_no_run(rig, protocol):  # Field case 6
    worker, client = await start(rig, protocol=protocol)
    call = {"type": "function_call", "call_id": "1", "name": "weather", "arguments": '{"city": "Os'}
    result = {"type": "function_call_output", "call_id": "1", "output": "bad JSON"}

    assert text_of(await create(client, input=["a", call, result, "try again"], tools=[WEATHER]))
    assert call_text("weather") in worker.calls[0].prompt
