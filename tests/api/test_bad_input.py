import codecs
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from herder.api import limits
from herder.api.embeddings import EmbeddingsDialect
from herder.api.openai_errors import error_body
from herder.api.tokenize import parse_detokenize, parse_tokenize
from herder.core.errors import InvalidRequest
from tests.api.harness import DIALECTS, LEAST, outcome, parse, refusal

PARSERS = {name: dialect.parse for name, dialect in DIALECTS.items()} | {
    "embeddings": EmbeddingsDialect().parse,
    "tokenize": parse_tokenize,
    "detokenize": parse_detokenize,
}
TOOL = {"type": "function", "function": {"name": "f"}}


def nested(depth):
    value = {}
    for _ in range(depth - 1):
        value = {"a": value}
    return value


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "empty"),
        (b'{"model": ', "not valid JSON"),
        (b"{} {}", "not valid JSON"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b'{"a": "\\ud83d\\ude00", ', "not valid JSON"),
        (b"[]", "object"),
        (b'{"temperature": 1e999}', "out of range"),
        (b'{"unknown": "\xff"}', "UTF-8 (byte 13)"),
        ("{}".encode("utf-16"), "UTF-8"),
        (b'{"a": "\\ud83d"}', "surrogate"),
        pytest.param(b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested", id="deep"),
    ],
)
def test_a_body_that_is_no_json_object_is_refused_with_the_cause(body, cause):
    for read in PARSERS.values():
        error = refusal(read, body)
        assert error.code == "invalid_json"
        assert cause in error.message


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_byte_order_mark_and_crlf_change_nothing(dialect):
    body = json.dumps(LEAST[dialect], indent=1).encode()
    read = PARSERS[dialect]
    assert read(codecs.BOM_UTF8 + body.replace(b"\n", b"\r\n")) == read(body)


@pytest.mark.parametrize(
    ("key", "value", "code"),
    [
        ("temperature", "hot", "invalid_type"),
        ("temperature", True, "invalid_type"),
        ("temperature", -0.1, "decimal_below_min_value"),
        ("temperature", 10**400, "decimal_above_max_value"),
        ("top_p", 0, "decimal_below_min_value"),
        ("top_p", 1.01, "decimal_above_max_value"),
        ("top_k", -2, "integer_below_min_value"),
        ("top_k", 1.5, "invalid_type"),
        ("repetition_penalty", 0, "decimal_below_min_value"),
        ("presence_penalty", 2.5, "decimal_above_max_value"),
        ("seed", 2**63, "integer_above_max_value"),
        ("n", 0, "integer_below_min_value"),
        ("n", True, "invalid_type"),
        ("n", limits.MAX_N + 1, "integer_above_max_value"),
        ("best_of", 0, "integer_below_min_value"),
        ("ignore_eos", "yes", "invalid_type"),
        ("stop", 3, "invalid_type"),
        ("stop", [""], "invalid_value"),
        ("stop", ["a"] * (limits.MAX_STOP_STRINGS + 1), "array_above_max_length"),
        ("logit_bias", {"cat": 1}, "invalid_value"),
        ("logit_bias", {"-1": 1}, "integer_below_min_value"),
        ("logit_bias", {"1": "high"}, "invalid_type"),
        ("json_schema", "{", "invalid_value"),
        ("json_schema", nested(limits.MAX_DEPTH + 1), "invalid_value"),
        ("guided_choice", [], "empty_array"),
    ],
)
def test_every_dialect_refuses_a_bad_sampling_value_by_name(key, value, code):
    errors = {
        "chat": refusal(parse, "chat", **{key: value}),
        "completions": refusal(parse, "completions", **{key: value}),
        "generate": refusal(parse, "generate", sampling_params={key: value}),
    }
    for dialect, error in errors.items():
        param = f"sampling_params.{key}" if dialect == "generate" else key
        assert (error.param, error.code) == (param, code)
        assert f"'{param}'" in error.message
        assert len(error.message) < 200


@pytest.mark.parametrize(
    ("dialect", "fields", "param"),
    [
        ("chat", {"model": 1}, "model"),
        ("chat", {"messages": None}, "messages"),
        ("chat", {"messages": []}, "messages"),
        ("chat", {"messages": ["hi"]}, "messages[0]"),
        ("chat", {"messages": [{"content": "hi"}]}, "messages[0].role"),
        ("chat", {"messages": [{"role": "user"}]}, "messages[0].content"),
        ("chat", {"messages": [{"role": "user", "content": 1}]}, "messages[0].content"),
        (
            "chat",
            {"messages": [{"role": "user", "content": [{"type": "text"}]}]},
            "messages[0].content[0].text",
        ),
        (
            "chat",
            {"messages": [{"role": "assistant", "tool_calls": [{}]}]},
            "messages[0].tool_calls[0].function",
        ),
        ("chat", {"temperature": 2.1}, "temperature"),
        ("chat", {"max_tokens": 0}, "max_tokens"),
        ("chat", {"max_tokens": 2, "min_tokens": 3}, "min_tokens"),
        ("chat", {"top_logprobs": 2}, "top_logprobs"),
        ("chat", {"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        ("chat", {"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ("chat", {"functions": [{"name": "f", "parameters": nested(200)}]}, "functions[0].parameters"),
        ("chat", {"tool_choice": "required"}, "tool_choice"),
        ("chat", {"tools": [TOOL], "tool_choice": "f"}, "tool_choice"),
        ("chat", {"tools": [TOOL], "tool_choice": {"function": {"name": "g"}}}, "tool_choice"),
        ("chat", {"response_format": {"type": "yaml"}}, "response_format.type"),
        ("chat", {"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ("chat", {"guided_regex": "a", "ebnf": "b"}, "ebnf"),
        ("chat", {"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ("completions", {"prompt": None}, "prompt"),
        ("completions", {"prompt": []}, "prompt"),
        ("completions", {"prompt": [[1], []]}, "prompt[1]"),
        ("completions", {"prompt": [1, -1]}, "prompt[1]"),
        ("completions", {"prompt": [[1, 2**32]]}, "prompt[0][1]"),
        ("completions", {"prompt": ["a"] * 64, "n": 65}, "n"),
        ("completions", {"logprobs": True}, "logprobs"),
        ("generate", {"text": None}, "text"),
        ("generate", {"text": [1]}, "text"),
        ("generate", {"input_ids": "a"}, "input_ids"),
        ("generate", {"sampling_params": {"max_new_tokens": -1}}, "sampling_params.max_new_tokens"),
    ],
)
def test_a_refusal_names_the_parameter(dialect, fields, param):
    assert refusal(parse, dialect, **fields).param == param


def test_values_at_the_limits_are_taken():
    request = parse(
        "chat",
        n=limits.MAX_N,
        stop=["a" * limits.MAX_STOP_LENGTH] * limits.MAX_STOP_STRINGS,
        chat_template_kwargs=nested(limits.MAX_DEPTH),
    ).request
    assert (request.n, len(request.decoding.stop)) == (limits.MAX_N, limits.MAX_STOP_STRINGS)


FULL_BODY = {
    "model": "m",
    "messages": [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "u"}}, {"text": "a"}]},
        {"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}]},
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]},
    ],
    "tools": [TOOL],
    "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [TOOL]}},
    "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
    "structured_outputs": {"json": {}},
    "stream_options": {"include_usage": True},
    "reasoning": {"effort": "low"},
    "logit_bias": {"1": 1},
    "prompt": ["a"],
    "input": [[1]],
    "input_ids": [1],
    "tokens": [[1]],
    "sampling_params": [{"stop": ["a"], "stop_token_ids": [1]}],
    "bad_words": ["a"],
}
ODD_VALUES = st.sampled_from(
    [None, True, 0, -1, 1.5, 1e300, 10**30, "", "a", [], [None], [[]], {}, [{}], {"a": []}]
)


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


@settings(max_examples=400)
@given(st.data())
def test_any_value_in_any_place_is_taken_or_refused_but_never_crashes(data):
    body = json.loads(json.dumps(FULL_BODY))
    parent, key = data.draw(st.sampled_from(list(places(body))))
    parent[key] = data.draw(ODD_VALUES)
    for read in PARSERS.values():
        error = outcome(read, json.dumps(body).encode())
        if isinstance(error, InvalidRequest):
            assert json.loads(error_body(error))["error"]["param"] in error.message


def test_the_body_that_is_varied_is_itself_taken():
    assert all(read(json.dumps(FULL_BODY).encode()) for read in PARSERS.values())
