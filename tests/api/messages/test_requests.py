import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from herder.api.messages.dialect import MessagesDialect
from herder.api.messages.errors import error_body
from herder.core.errors import InvalidRequest
from herder.core.request import MediaRef, Message, Reasoning, Text, ToolCall, ToolChoice
from tests.server.messages.agent import HELLO, READ

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
NOTES = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "buy milk"}}
FOUND = {"type": "search_result", "title": "T", "source": "s", "content": [{"type": "text", "text": "hit"}]}
AGENT_TURN = {
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "messages": [
        {"role": "user", "content": [NOTES, FOUND]},
        {"role": "user", "content": "look"},
        {
            "role": "assistant",
            "content": [
                {"type": "redacted_thinking", "data": "opaque"},
                {"type": "thinking", "thinking": "hm", "signature": "another's"},
                {"type": "tool_use", "id": "t1", "name": "read", "input": {"path": "é.png"}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": [IMAGE]}]},
        {"role": "system", "content": "900 tokens left"},
    ],
    "tools": [READ | {"input_examples": [{"path": "a"}]}],
    "tool_choice": {"type": "tool", "name": "read", "disable_parallel_tool_use": True},
    "thinking": {"type": "adaptive"},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {}}},
    "metadata": {"user_id": "u"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
}


def parse(**fields):
    return MessagesDialect().parse(json.dumps(HELLO | fields).encode()).request


def test_an_agents_turn_is_read_whole():
    request = parse(**AGENT_TURN)

    assert request.messages == [
        Message("system", [Text("Be brief.")]),
        Message("user", [Text(text) for text in ("Notes", "buy milk", "T (s)", "hit", "look")]),
        Message("assistant", [Reasoning("hm"), ToolCall("t1", "read", '{"path":"é.png"}')]),
        Message("tool", [MediaRef("image", "data:image/png;base64,AAAA")], tool_call_id="t1"),
        Message("system", [Text("900 tokens left")]),
    ]
    assert request.tools[0].definition["description"] == 'Reads a file\nExample inputs: [{"path":"a"}]'
    assert request.tool_choice == ToolChoice("required", ("read",), parallel=False)
    assert (request.relay_only, request.unknown_fields) == ((), 0)


def test_the_billing_header_is_cut_from_a_string_too():
    request = parse(system="x-anthropic-billing-header: cch=aaaaa;\r\nBe brief.")

    assert request.messages[0] == Message("system", [Text("Be brief.")])


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, None),
        ({"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}, "none"),
        ({"thinking": {"type": "adaptive"}}, "high"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "low"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "low"),
        ({"thinking": {"type": "enabled", "budget_tokens": 10_000}}, "medium"),
        ({"thinking": {"type": "enabled", "budget_tokens": 31_999}}, "high"),
    ],
)
def test_thinking_becomes_an_effort(fields, effort):
    assert parse(**fields).templating.reasoning_effort == effort


def test_an_empty_prefill_is_none():
    request = parse(messages=[*HELLO["messages"], {"role": "assistant", "content": ""}])

    assert (len(request.messages), request.templating.continue_final_message) == (1, False)


def test_an_answer_with_nothing_in_it_is_no_turn():
    empty = {"role": "assistant", "content": [{"type": "text", "text": ""}]}

    request = parse(messages=[*HELLO["messages"], empty, {"role": "user", "content": "well?"}])

    assert request.messages == [Message("user", [Text("hello"), Text("well?")])]


def test_tool_search_and_clearing_are_accepted():
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    found = {"tool_references": [{"type": "tool_reference", "tool_name": "read"}]}
    searched = [
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": search["name"], "input": {"query": "re"}},
        {"type": "tool_search_tool_result", "tool_use_id": "srvtoolu_1", "content": found},
    ]

    request = parse(
        messages=[*HELLO["messages"], {"role": "assistant", "content": searched}],
        tools=[search, READ | {"defer_loading": True}],
        context_management={"edits": [{"type": "clear_tool_uses_20250919"}]},
    )

    assert (request.relay_only, [tool.name for tool in request.tools]) == ((), ["read"])
    assert request.messages[-1].parts == [Text("These tools are now available: read")]


def said(block):
    return {"messages": [{"role": "user", "content": [block]}]}


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"container": "c"}, "container"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type=bash_20250124"),
        (
            said({"type": "document", "source": {"type": "base64"}}),
            "messages[0].content[0].source.type=base64",
        ),
        (said(NOTES | {"citations": {"enabled": True}}), "messages[0].content[0].citations.enabled"),
        (said({"type": "container_upload"}), "messages[0].content[0].type=container_upload"),
        (
            {"context_management": {"edits": [{"type": "compact"}]}},
            "context_management.edits[0].type=compact",
        ),
    ],
)
def test_what_only_anthropic_can_do_is_noted_by_name(fields, name):
    assert parse(**fields).relay_only == (name,)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        (said({"type": "tool_result"}), "messages[0].content[0].tool_use_id"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"tools": [READ], "tool_choice": {"type": "tool", "name": "write"}}, "tool_choice.name"),
        ({"stop_sequences": [""]}, "stop_sequences"),
    ],
)
def test_bad_input_is_named(fields, param):
    with pytest.raises(InvalidRequest) as refusal:
        parse(**fields)

    assert refusal.value.param == param


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@given(st.data(), st.sampled_from([None, 1, -1.5, True, "", "assistant", [], [1], [[]], {}, {"type": []}]))
def test_any_value_anywhere_is_read_or_refused(data, value):
    body = json.loads(json.dumps(HELLO | AGENT_TURN))
    holder, key = data.draw(st.sampled_from(list(places(body))))
    holder[key] = value

    try:
        outcome = parse(**body).messages
    except InvalidRequest as error:
        outcome = error.param

    assert outcome


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 100 tokens, but the prompt has 217",
        "This model's maximum context length is 100 tokens. However, your prompt contains 217 input tokens",
        "This model's maximum context length is 100 tokens. However, your messages resulted in 217 tokens.",
        "The input (217 tokens) is longer than the model's context length (100 tokens).",
        "prompt is too long: 217 tokens > 100 maximum",
    ],
)
def test_any_upstreams_words_for_a_long_prompt_become_anthropics(message):
    body = json.loads(error_body(InvalidRequest(message, code="context_length_exceeded")))

    assert body["error"]["message"] == "prompt is too long: 217 tokens > 100 maximum"
