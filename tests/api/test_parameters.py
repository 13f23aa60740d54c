"""A parameter of chat's that changes the answer is honoured or refused by every API that takes messages."""

import json

import pytest

from herder.api import parameters
from herder.api.chat.dialect import ChatDialect
from herder.api.messages.dialect import MessagesDialect
from herder.api.responses.body import parse_order
from herder.core.errors import InvalidRequest
from herder.core.request import Constraint

HELLO = [{"role": "user", "content": "hello"}]
APIS = {
    "chat": (ChatDialect().parse, {"messages": HELLO}),
    "messages": (MessagesDialect().parse, {"messages": HELLO, "max_tokens": 9}),
    "responses": (parse_order, {"input": HELLO}),
}
SCHEMA = {"type": "array"}
BY_SCHEMA = Constraint("json_schema", '{"type":"array"}')
HONOURED = [
    ("stop", "x", lambda request: request.decoding.stop, ("x",)),
    ("include_stop_str_in_output", True, lambda request: request.decoding.include_stop, True),
    ("no_stop_trim", True, lambda request: request.decoding.include_stop, True),
    ("skip_special_tokens", False, lambda request: request.decoding.skip_special_tokens, False),
    ("seed", 3, lambda request: request.sampling.seed, 3),
    ("max_tokens", 5, lambda request: request.sampling.max_tokens, 5),
    ("max_completion_tokens", 5, lambda request: request.sampling.max_tokens, 5),
    ("reasoning_effort", "low", lambda request: request.templating.reasoning_effort, "low"),
    ("guided_choice", ["a"], lambda request: request.constraint, Constraint("choice", '["a"]')),
    ("structured_outputs", {"json": SCHEMA}, lambda request: request.constraint, BY_SCHEMA),
    *(
        ("response_format", wanted, lambda request: request.constraint, BY_SCHEMA)
        for wanted in (
            {"type": "json_object", "schema": SCHEMA},
            {"type": "json_object", "json_schema": {"schema": SCHEMA}},
            {"type": "json_schema", "json_schema": {"name": "a"}, "schema": SCHEMA},
        )
    ),
]
OTHERS = {
    **dict.fromkeys(parameters.RELAY_ONLY, "x"),
    "add_generation_prompt": False,
    "add_special_tokens": True,
    "audio": {"voice": "alloy"},
    "best_of": 3,
    "chat_template": "x",
    "continue_final_message": True,
    "documents": [{"text": "x"}],
    "echo": True,
    "functions": [{"name": "f"}],
    "include_reasoning": False,
    "logprobs": True,
    "modalities": ["audio"],
    "n": 2,
    "parallel_tool_calls": False,
    "prediction": {"type": "content", "content": "x"},
    "prompt_logprobs": 0,
    "reasoning": {"effort": "low"},
    "return_token_ids": True,
    "top_logprobs": 2,
    "verbosity": "low",
    "web_search_options": {},
}


def read(api, **fields):
    parse, least = APIS[api]
    return parse(json.dumps(least | fields).encode()).request


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(("name", "value", "place", "expected"), HONOURED)
def test_what_every_api_honours(api, name, value, place, expected):
    request = read(api, **{name: value})
    assert (place(request), request.relay_only, request.unknown_fields) == (expected, (), 0)


def is_dropped(api, name, value):
    try:
        request = read(api, **{name: value})
    except InvalidRequest as refusal:
        return refusal.param != name
    return request.unknown_fields or request == read(api)


@pytest.mark.parametrize("api", APIS)
def test_no_other_is_dropped(api):
    assert [name for name, value in OTHERS.items() if is_dropped(api, name, value)] == []


@pytest.mark.parametrize("api", APIS)
def test_neutral_values_are_accepted(api):
    neutral = {"n": 1, "best_of": 1, "modalities": ["text"], "logprobs": False, "parallel_tool_calls": True}
    assert read(api, **neutral, bad_words=[], top_logprobs=0, web_search_options=None) == read(api)


@pytest.mark.parametrize("api", APIS)
def test_a_schema_in_the_place_of_its_wrapper_is_refused(api):
    with pytest.raises(InvalidRequest) as refusal:
        read(api, response_format={"type": "json_schema", "json_schema": SCHEMA})
    assert refusal.value.param == "response_format.json_schema.schema"
    nameless = read(
        api, response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": None}}
    )
    assert nameless.constraint == Constraint("json_object")


def test_an_apis_own_spelling_meets_chats():
    assert read("messages", stop_sequences=["a"], stop=["b"]).decoding.stop == ("a", "b")
    assert (
        read("responses", text={"format": {"type": "json_object", "schema": SCHEMA}}).constraint == BY_SCHEMA
    )
    with pytest.raises(InvalidRequest, match=r"already constrained by 'output_config\.format'"):
        read("messages", output_config={"format": {"type": "json_schema", "schema": SCHEMA}}, regex="a")
