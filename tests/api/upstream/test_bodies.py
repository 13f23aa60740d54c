import json

import msgspec
import pytest
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

from herder.api.chat.dialect import ChatDialect
from herder.api.completions.dialect import CompletionsDialect
from herder.api.messages.dialect import MessagesDialect
from herder.api.responses.body import parse_order
from herder.api.responses.transcript import as_messages
from herder.api.upstream.dialects import upstream_for
from herder.core.capabilities import Capabilities
from herder.core.errors import Unsupported
from tests.server.messages.agent import SCHEMA

ENGINE = Capabilities(dialects=frozenset({"chat", "completions"}))
OPENAI = Capabilities(dialects=frozenset({"chat", "completions"}), hosted=True)
ANTHROPIC = Capabilities(dialects=frozenset({"messages"}), hosted=True)

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("read", "ls")]
CALLS = [
    {"id": id, "type": "function", "function": {"name": "read", "arguments": '{"path":"a"}'}} for id in "ab"
]
TURN = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "look"},
        {"role": "assistant", "content": "On it.", "tool_calls": CALLS},
        {"role": "tool", "tool_call_id": "a", "content": [IMAGE]},
        {"role": "tool", "tool_call_id": "b", "content": "text"},
    ],
    "tools": TOOLS,
    "tool_choice": {"type": "function", "function": {"name": "ls"}},
    "parallel_tool_calls": False,
    "max_tokens": 9,
    "stop": [";"],
    "reasoning_effort": "low",
    "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    "stream": True,
}


def parse(dialect, body):
    return dialect.parse(json.dumps({"model": "m", **body}).encode()).request


def translate(can, dialect=None, **body):
    request = parse(dialect or ChatDialect(), body)
    return json.loads(msgspec.json.encode(upstream_for(request, can).body(request, can)))


def test_an_engine_is_asked_for_the_same_request():
    extras = {"top_k": -1, "min_p": 0.1, "seed": 3, "n": 2, "logit_bias": {"5": 1}, "ignore_eos": True}
    extras |= {"logprobs": True, "top_logprobs": 2, "chat_template_kwargs": {"enable_thinking": True, "a": 1}}

    assert parse(ChatDialect(), translate(ENGINE, **TURN, **extras)) == parse(ChatDialect(), TURN | extras)


def test_anthropic_is_asked_for_the_same_request_in_its_own_keys():
    body = translate(ANTHROPIC, **TURN)

    assert parse(MessagesDialect(), body) == parse(ChatDialect(), TURN)
    assert body.keys() <= MessageCreateParamsStreaming.__annotations__.keys()
    assert [turn["role"] for turn in body["messages"]] == ["user", "assistant", "user"]


def test_openai_gets_its_own_keys_and_images_after_the_results():  # Field case 21
    body = translate(OPENAI, **TURN)

    assert body.keys() <= CompletionCreateParamsStreaming.__annotations__.keys()
    assert (body["max_completion_tokens"], "max_tokens" in body) == (9, False)
    *_, first, second, shown = body["messages"]
    assert (first["role"], type(first["content"]), second["role"]) == ("tool", str, "tool")
    assert (shown["role"], shown["content"][1]) == ("user", IMAGE)


@pytest.mark.parametrize("closed", [False, True])
def test_a_schema_is_strict_where_openai_allows_it(closed):
    schema = {"type": "object", "properties": {"a": SCHEMA | {"additionalProperties": not closed}}}
    schema |= {"required": ["a"], "additionalProperties": False}
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}

    body = translate(OPENAI, **TURN | {"response_format": wanted})

    assert body["response_format"]["json_schema"]["strict"] is closed


def test_an_allowed_set_leaves_the_other_tools_out():
    choice = {"type": "allowed_tools", "mode": "auto", "tools": TOOLS[1:]}

    assert translate(ENGINE, **TURN | {"tool_choice": choice})["tools"] == TOOLS[1:]


def test_a_malformed_call_in_the_history_is_repaired():  # Field case 6
    broken = {"id": "functions.read:0", "function": {"name": "read", "arguments": '{"path": "sr'}}
    messages = [{"role": "user", "content": "go"}, {"role": "assistant", "tool_calls": [broken]}]

    for_engine = translate(ENGINE, messages=messages)["messages"][1]["tool_calls"][0]
    for_anthropic = translate(ANTHROPIC, messages=messages)["messages"][1]["content"][0]

    assert for_engine["function"]["arguments"] == "{}"
    assert (for_anthropic["input"], for_anthropic["id"]) == ({}, "functions_read_0")


def test_plain_prompts_become_completions():
    body = {"prompt": ["a", "b"], "max_tokens": 3, "stream": True}
    dialect = CompletionsDialect()

    assert parse(dialect, translate(ENGINE, dialect, **body)) == parse(dialect, body)


@pytest.mark.parametrize(
    ("can", "fields", "name"),
    [
        (ENGINE, {"use_beam_search": True}, "use_beam_search"),
        (ENGINE, {"return_token_ids": True}, "return_token_ids"),
        (OPENAI, {"top_k": 5}, "top_k"),
        (OPENAI, {"continue_final_message": True}, "prefill"),
        (ANTHROPIC, {"n": 2}, "n"),
        (ANTHROPIC, {"seed": 1}, "seed"),
        (ANTHROPIC, {"logprobs": True}, "logprobs"),
        (ANTHROPIC, {"min_p": 0.1}, "min_p"),
        (ANTHROPIC, {"response_format": {"type": "json_object"}}, "json_object"),
    ],
)
def test_what_an_upstream_cannot_honour_is_refused_by_name(can, fields, name):
    with pytest.raises(Unsupported, match=rf"honour .*\b{name}\b"):
        translate(can, **TURN | fields)


def test_a_schemas_name_and_description_are_passed_on():
    spec = {"name": "place", "description": "Where it is", "schema": SCHEMA}
    own = {"input": "a", "text": {"format": {"type": "json_schema", **spec}}, "guided_json": SCHEMA}
    chats = TURN | {"response_format": {"type": "json_schema", "json_schema": spec}}
    order = parse_order(json.dumps(own).encode())
    order.request.messages = as_messages(None, order.items)

    for request in (parse(ChatDialect(), chats), order.request):
        for_openai, for_anthropic = (
            upstream_for(request, can).body(request, can) for can in (OPENAI, ANTHROPIC)
        )

        assert for_openai["response_format"]["json_schema"].items() >= spec.items()
        assert for_anthropic["output_config"]["format"]["schema"] == SCHEMA | {"description": "Where it is"}
