import json

import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from herder.api import parameters
from herder.api.chat.dialect import ChatDialect
from herder.core.errors import InvalidRequest
from herder.core.request import (
    Constraint,
    Decoding,
    MediaRef,
    Message,
    Reasoning,
    Request,
    Sampling,
    Templating,
    Text,
    ToolCall,
    ToolChoice,
)
from tests.api.harness import DIALECTS, LEAST, outcome, parse

F, G = ({"type": "function", "function": {"name": name}} for name in "fg")
SHARED_SAMPLING = {
    "temperature": 0.5,
    "top_p": 0.9,
    "top_k": 40,
    "min_p": 0.1,
    "repetition_penalty": 1.1,
    "frequency_penalty": -1.0,
    "presence_penalty": 1.0,
    "seed": -3,
    "ignore_eos": True,
}


def chat(**fields):
    return parse("chat", **fields).request


def test_the_least_request_leaves_everything_to_defaults():
    request = DIALECTS["chat"].parse(json.dumps(LEAST["chat"]).encode()).request
    assert request == Request(model=None, messages=[Message("user", [Text("hi")])])
    assert parse("completions").request.sampling == Sampling(max_tokens=16)
    assert parse("generate").request.sampling == Sampling(max_tokens=128)


def test_every_dialect_reads_the_same_sampling():
    shared = {**SHARED_SAMPLING, "stop_token_ids": [2.0], "logit_bias": {"7": -1000}, "stop": ";", "n": 2.0}
    requests = [
        chat(**shared, max_tokens=1, max_completion_tokens=9, min_tokens=2, logprobs=True, top_logprobs=3),
        parse("completions", **shared, max_tokens=9.0, min_tokens=2, logprobs=3).request,
        parse(
            "generate",
            sampling_params={**shared, "max_new_tokens": 9, "min_new_tokens": 2},
            return_logprob=True,
            top_logprobs_num=3,
        ).request,
    ]
    expected = Sampling(
        **SHARED_SAMPLING, max_tokens=9, min_tokens=2, stop_token_ids=(2,), logit_bias={7: -100}, logprobs=3
    )
    for request in requests:
        assert request.sampling == expected
        assert type(request.n) is type(request.sampling.max_tokens) is int
        assert (request.n, request.decoding.stop, request.relay_only, request.unknown_fields) == (
            2,
            (";",),
            (),
            0,
        )


def test_decoding_and_templating_options():
    request = chat(
        top_k=-1,
        include_stop_str_in_output=True,
        skip_special_tokens=False,
        return_token_ids=True,
        continue_final_message=True,
        reasoning_effort="High",
        chat_template_kwargs={"enable_thinking": False},
    )
    assert request.sampling.top_k == 0
    assert request.decoding == Decoding(include_stop=True, skip_special_tokens=False, token_ids=True)
    assert request.templating == Templating(
        add_generation_prompt=False,
        continue_final_message=True,
        reasoning_effort="high",
        variables={"enable_thinking": False},
    )


@pytest.mark.parametrize(
    ("dialect", "params"), [("chat", chat_create_params), ("completions", completion_create_params)]
)
def test_every_parameter_of_the_sdk_is_known_and_null_means_absent(dialect, params):
    names = params.CompletionCreateParamsBase.__annotations__.keys() - {"model", *LEAST[dialect]}
    assert parse(dialect, **dict.fromkeys(names)) == parse(dialect)
    for name in names:
        result = outcome(parse, dialect, **{name: "?"})
        if isinstance(result, InvalidRequest):
            assert result.param == name
        else:
            assert result.request.unknown_fields == 0, name


@pytest.mark.parametrize(
    ("dialect", "fields", "name"),
    [
        ("chat", {"modalities": ["text", "audio"]}, "modalities"),
        ("chat", {"prediction": {"type": "content", "content": "a"}}, "prediction"),
        ("chat", {"web_search_options": {}}, "web_search_options"),
        ("chat", {"thinking_token_budget": 0}, "thinking_token_budget"),
        ("chat", {"include_reasoning": False}, "include_reasoning"),
        ("chat", {"cache_salt": "s"}, "cache_salt"),
        ("chat", {"logprobs": True, "top_logprobs": -1}, "top_logprobs"),
        ("chat", {"tools": [F, {"type": "custom", "custom": {"name": "c"}}]}, "tools[1].type"),
        (
            "chat",
            {"messages": [{"role": "user", "content": [{"type": "file"}]}]},
            "messages[0].content[0].type",
        ),
        (
            "chat",
            {"structured_outputs": {"json": {}, "whitespace_pattern": " "}},
            "structured_outputs.whitespace_pattern",
        ),
        ("completions", {"n": 2, "best_of": 3}, "best_of"),
        ("completions", {"suffix": "end"}, "suffix"),
        ("completions", {"prompt": None, "prompt_embeds": "AAAA"}, "prompt_embeds"),
        ("generate", {"image_data": "a.png"}, "image_data"),
        ("generate", {"sampling_params": {"stop_regex": "a+"}}, "sampling_params.stop_regex"),
        (
            "generate",
            {"text": ["a", "b"], "sampling_params": [{"top_k": 1}, {"top_k": 2}]},
            "sampling_params",
        ),
    ],
)
def test_what_only_an_http_worker_can_honour_is_named(dialect, fields, name):
    request = parse(dialect, **fields).request
    assert (request.relay_only, request.unknown_fields) == ((name,), 0)


def test_neutral_values_and_hints_change_nothing():
    neutral = {**parameters.CHAT_RELAY_ONLY, "bad_words": [], "length_penalty": 1.0, "best_of": 1}
    assert chat(**neutral, **dict.fromkeys(parameters.HINTS, "x")) == chat()


def test_unknown_fields_are_counted_at_any_depth():
    messages = [{"role": "user", "mood": 1, "content": [{"type": "text", "text": "a", "font": 2}]}]
    request = chat(messages=messages, future_knob={"a": 1}, stream_options={"novel": True})
    assert (request.unknown_fields, request.relay_only) == (4, ())


def test_a_conversation_keeps_its_parts_in_order():
    broken = '{"path": "sr'
    calls = [
        {"id": "a", "type": "function", "function": {"name": "f", "arguments": broken}},
        {"id": "b", "function": {"name": "g", "arguments": {"z": 1, "a": "é"}}},
    ]
    media = [
        {"type": "text", "text": "Look", "cache_control": {"type": "ephemeral"}},
        {"type": "image_url", "image_url": {"url": "data:,i", "detail": "auto"}},
        {"type": "video_url", "video_url": "data:,v"},
        {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "mp3"}},
    ]
    request = chat(
        messages=[
            {"role": " User ", "name": "ann", "content": media},
            {"role": "assistant", "content": "So", "reasoning": "hm", "tool_calls": calls, "refusal": None},
            {"role": "tool", "tool_call_id": "a", "content": ""},
            {"role": "ipython", "content": "x"},
        ]
    )
    refs = [
        MediaRef("image", "data:,i"),
        MediaRef("video", "data:,v"),
        MediaRef("audio", "data:audio/mp3;base64,AAAA"),
    ]
    assert request.messages == [
        Message("user", [Text("Look"), *refs], name="ann"),
        Message(
            "assistant",
            [Reasoning("hm"), Text("So"), ToolCall("a", "f", broken), ToolCall("b", "g", '{"z":1,"a":"é"}')],
        ),
        Message("tool", [Text("")], tool_call_id="a"),
        Message("ipython", [Text("x")]),
    ]
    assert request.unknown_fields == 0


def test_a_tool_keeps_the_callers_key_order():
    function = {
        "parameters": {"properties": {"zeta": {}, "alpha": {"default": None}}},
        "name": "f",
        "x-team": 1,
    }
    (tool,) = chat(tools=[{"type": "function", "function": function}]).tools
    assert json.dumps(tool.definition) == json.dumps(function)


@pytest.mark.parametrize(
    ("given", "choice"),
    [
        ("none", ToolChoice("none")),
        ("Required", ToolChoice("required")),
        (G, ToolChoice("required", ("g",))),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [G]}},
            ToolChoice("auto", ("g",)),
        ),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [{"name": "f"}]},
            ToolChoice("required", ("f",)),
        ),
        ({"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}}, ToolChoice("none")),
    ],
)
def test_tool_choice(given, choice):
    assert chat(tools=[F, G], tool_choice=given).tool_choice == choice


def test_legacy_functions_become_tools_and_results_find_their_call():
    request = chat(
        functions=[{"name": "f"}],
        function_call={"name": "f"},
        messages=[
            {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": "{}"}},
            {"role": "function", "name": "f", "content": "1"},
        ],
    )
    (call,), result = request.messages[0].parts, request.messages[1]
    assert result == Message("tool", [Text("1")], name="f", tool_call_id=call.id)
    assert request.tool_choice == ToolChoice("required", ("f",), parallel=False)


SCHEMA = {"type": "object", "properties": {"z": {}, "a": {}}}
BY_SCHEMA = Constraint("json_schema", json.dumps(SCHEMA, separators=(",", ":")))


@pytest.mark.parametrize(
    ("fields", "constraint"),
    [
        ({"response_format": {"type": "text"}}, None),
        ({"response_format": {"type": "json_object"}}, Constraint("json_object")),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
            Constraint("json_schema", BY_SCHEMA.value, name="a"),
        ),
        ({"response_format": {"type": "json_object"}, "guided_json": SCHEMA}, BY_SCHEMA),
        ({"structured_outputs": {"json": json.dumps(SCHEMA)}}, BY_SCHEMA),
        ({"structured_outputs": {"choice": ["a"]}}, Constraint("choice", '["a"]')),
        ({"guided_regex": "a+", "regex": "a+"}, Constraint("regex", "a+")),
        ({"ebnf": 'root ::= "a"'}, Constraint("grammar", 'root ::= "a"')),
        (
            {"response_format": {"type": "structural_tag", "format": {}}},
            Constraint("structural_tag", '{"type":"structural_tag","format":{}}'),
        ),
    ],
)
def test_constraints(fields, constraint):
    assert chat(**fields).constraint == parse("completions", **fields).request.constraint == constraint


@pytest.mark.parametrize(
    ("prompt", "prompts"),
    [("", [""]), (["a", "b"], ["a", "b"]), ([1, 2], [[1, 2]]), ([[1], [2.0, 3]], [[1], [2, 3]])],
)
def test_prompt_batches(prompt, prompts):
    assert parse("completions", prompt=prompt).request.prompts == prompts


def test_echo_asks_for_prompt_logprobs_only_with_logprobs():
    scoring = parse("completions", echo=True, logprobs=0, max_tokens=0).request.sampling
    assert scoring == Sampling(max_tokens=0, logprobs=0, prompt_logprobs=0)
    assert parse("completions", echo=True).request.sampling.prompt_logprobs is None


def test_requests_with_the_same_options_share_nothing_that_changes():
    body = b'{"messages": [{"role": "user", "content": "%b", "x": 1}], "seed": -1, "temperature": %b, "y": 1}'
    first = ChatDialect().parse(body % (b"one", b"1")).request
    first.model, first.sampling.temperature = "changed", 0.5

    second = ChatDialect().parse(body % (b"two", b"1")).request

    assert (second.model, second.sampling.temperature, second.sampling.seed) == (None, 1, None)
    assert (second.messages[0].parts[0].text, second.unknown_fields) == ("two", 2)
    with pytest.raises(InvalidRequest, match="temperature"):
        ChatDialect().parse(body % (b"two", b"true"))
