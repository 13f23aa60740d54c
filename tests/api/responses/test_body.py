"""From a body to a request and its messages."""

import base64
import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from herder.api.responses import body
from herder.api.responses.transcript import as_messages
from herder.api.responses.truncation import expendable, without
from herder.core.errors import InvalidRequest
from herder.core.request import Constraint, MediaRef, Message, Reasoning, Text, ToolCall, ToolChoice

F, G = ({"type": "function", "name": name} for name in "fg")
TOOLS = [F, {"type": "custom", "name": "c"}, {"type": "namespace", "name": "n", "tools": [F, G]}]


def parse(**fields):
    return body.parse_order(json.dumps({"input": "a", **fields}).encode())


def messages(*items):
    return as_messages(None, parse(input=items).items)


def user(*parts):
    return [{"role": "user", "content": parts}]


def call(id):
    return {"type": "function_call", "call_id": id, "name": "f", "arguments": "{}"}


def output(id, value="r"):
    return {"type": "function_call_output", "call_id": id, "output": value}


def test_one_turn_of_items_is_one_assistant_message():
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]}

    read = messages(
        "q", thought, {"role": " Assistant", "content": "so"}, call("1"), call("2"), output("1", {"a": 1})
    )

    calls = [ToolCall(id, "f", "{}") for id in "12"]
    assert read[1:] == [
        Message("assistant", [Reasoning("hm"), Text("so"), *calls]),
        Message("tool", [Text('{"a":1}')], "f", "1"),
    ]


def test_media_and_text_files():
    image = {"type": "input_image", "image_url": "data:image/png;base64,AA=="}
    note = {
        "type": "input_file",
        "filename": "a.txt",
        "file_data": base64.b64encode("\ufeffé".encode()).decode(),
    }
    photo = {"type": "input_file", "filename": "a.png", "file_data": "AA=="}

    said, result = messages(*user(note, photo), output("1", [image]))

    assert said.parts == [Text("a.txt:\né"), MediaRef("image", image["image_url"])]
    assert (result.tool_call_id, result.parts) == ("1", [MediaRef("image", image["image_url"])])


@pytest.mark.parametrize(
    "data",
    [
        "Pz8/Pz8/Pj4+Pj4+YQ==",
        "Pz8_Pz8_Pj4-Pj4-YQ==",
        "Pz8/Pz8/\r\nPj4+Pj4+YQ",
        "data:text/plain;BASE64,Pz8%2FPz8%2FPj4%2BPj4%2BYQ%3D%3D",
        "data:,??????%3E>>>>>a",
    ],
)
def test_a_text_file_reads_the_same_however_it_was_encoded(data):
    [said] = messages(*user({"type": "input_file", "file_data": data}))
    assert said.parts == [Text("??????>>>>>>a")]


def file(name, content, media_type=None):
    data = base64.b64encode(content).decode()
    data = f"data:{media_type};base64,{data}" if media_type else data
    return user({"type": "input_file", "filename": name, "file_data": data})


@pytest.mark.parametrize("media_type", [None, "application/sql", "application/octet-stream"])
@pytest.mark.parametrize("name", ["a.rs", "a.sql", "a.rb", "a.ts", "a.sh", "a.svg", "Makefile", "png"])
def test_a_text_file_is_known_by_its_content(name, media_type):
    assert messages(*file(name, b"x = 1", media_type))[0].parts == [Text(f"{name}:\nx = 1")]


def test_media_is_known_by_its_name():
    [said] = messages(*file("A.WebP", b"\0"))
    assert said.parts == [MediaRef("image", "data:image/webp;base64,AA==")]


@pytest.mark.parametrize(
    "given",
    [
        file("a.txt", b"%PDF-1.4\n"),
        file("a.PDF", b"x"),
        file("a", b"x", "application/pdf"),
        file("a.tar", b"a\0\0"),
        file("a.txt", b"a\0b\0", "text/plain"),
        file("a.gz", b"\x1f\x8b\x08"),
    ],
)
def test_a_pdf_or_a_binary_file_is_refused(given):
    with pytest.raises(InvalidRequest) as refusal:
        parse(input=given)
    assert refusal.value.param == "input[0].content[0].file_data"


IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AA=="}


@pytest.mark.parametrize(
    ("value", "parts"),
    [
        (["shot:", IMAGE], [Text("shot:"), MediaRef("image", IMAGE["image_url"])]),
        (IMAGE, [MediaRef("image", IMAGE["image_url"])]),
        ({"type": "input_text", "text": "a"}, [Text("a")]),
        (["a", "b"], [Text('["a","b"]')]),
        ([{"type": "input_text", "text": "a"}, {}], [Text('[{"type":"input_text","text":"a"},{}]')]),
        ({"type": "image_url", "url": "a"}, [Text('{"type":"image_url","url":"a"}')]),
        (["a", {"type": ["text"]}], [Text('["a",{"type":["text"]}]')]),
        ({"type": "text", "size": 1}, [Text('{"type":"text","size":1}')]),
    ],
)
def test_a_tools_output_is_content_or_else_data(value, parts):
    assert messages(call("1"), output("1", value))[-1].parts == parts


def test_an_empty_answer_is_no_message():
    assert messages("a", {"role": "assistant", "content": ""}, "b") == messages("a", "b")


def test_a_search_on_the_server_has_nothing_to_find():
    searched = [{"type": "tool_search_call", "arguments": {}}, {"type": "tool_search_output", "tools": [F]}]

    order = parse(tools=[{"type": "tool_search"}, F | {"defer_loading": True}], input=["a", *searched])

    assert [tool.name for tool in order.request.tools] == ["f"]
    assert as_messages(None, order.items) == messages("a")


def test_a_choice_may_name_a_tool_that_an_item_brings():
    order = parse(input=[{"type": "additional_tools", "tools": [F]}, "a"], tool_choice=F)

    assert order.request.tool_choice == ToolChoice("required", ("f",))


def test_a_containers_network_policy_binds_and_its_secrets_are_not_echoed():
    policy = {"type": "allowlist", "domain_secrets": [{"domain": "a.org", "name": "KEY", "value": "hunter2"}]}

    order = parse(
        tools=[{"type": "code_interpreter", "container": {"type": "auto", "network_policy": policy}}]
    )

    assert order.request.served.hosted[0].options == {"network_policy": policy}
    assert order.echo["tools"][0]["container"] == {"type": "auto", "network_policy": {"type": "allowlist"}}


def test_repeated_ids_are_made_distinct():
    items = parse(input=[{"id": "x", "role": "user", "content": "a"}] * 2).items
    assert items[0]["id"] == "x" != items[1]["id"]


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("None", ToolChoice("none")),
        ("required", ToolChoice("required")),
        (F, ToolChoice("required", ("f",))),
        (G, ToolChoice("required", ("n__g",))),
        (F | {"namespace": "n"}, ToolChoice("required", ("n__f",))),
        ({"type": "custom", "name": "c"}, ToolChoice("required", ("c",))),
        (
            {"type": "allowed_tools", "tools": [{"type": "namespace", "name": "n"}]},
            ToolChoice("auto", ("n__f", "n__g")),
        ),
        (
            {"type": "allowed_tools", "mode": "required", "tools": [F, G]},
            ToolChoice("required", ("f", "n__g")),
        ),
        ({"type": "allowed_tools", "tools": []}, ToolChoice("none")),
    ],
)
def test_tool_choices(choice, expected):
    assert parse(tools=TOOLS, tool_choice=choice).request.tool_choice == expected


def test_parameters_reach_the_request():
    text = {"format": {"type": "json_schema", "name": "n", "schema": {"type": "array"}}}

    request = parse(
        text=text,
        reasoning={"effort": "High"},
        max_output_tokens=7,
        temperature=0,
        top_k=3,
        stop="x",
        novel=1,
    ).request

    assert request.constraint == Constraint("json_schema", '{"type":"array"}', name="n")
    assert (request.sampling.max_tokens, request.sampling.temperature, request.sampling.top_k) == (7, 0, 3)
    assert (request.templating.reasoning_effort, request.decoding.stop, request.unknown_fields) == (
        "high",
        ("x",),
        1,
    )


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"input": None}, "input", "Missing"),
        ({"input": 1}, "input", "a string or an array"),
        ({"input": [{"role": "robot", "content": "a"}]}, "input[0].role", "robot"),
        ({"input": [{"role": "user"}]}, "input[0].content", "Missing"),
        ({"input": [{"type": "computer_call"}]}, "input[0].type", "computer_call"),
        ({"input": [{"type": "function_call_output"}]}, "input[0].call_id", "Missing"),
        ({"input": user({"type": "input_image", "file_id": "f"})}, "input[0].content[0].file_id", "no files"),
        (
            {"input": user({"type": "input_file", "file_url": "u"})},
            "input[0].content[0].file_url",
            "not fetched",
        ),
        (
            {"input": user({"type": "input_file", "filename": "a.pdf", "file_data": "AA=="})},
            "input[0].content[0].file_data",
            "application/pdf",
        ),
        (
            {"input": user({"type": "input_file", "file_data": "/w=="})},
            "input[0].content[0].file_data",
            "UTF-8",
        ),
        (
            {"input": user({"type": "input_file", "file_data": "YW*Jj"})},
            "input[0].content[0].file_data",
            "base64",
        ),
        ({"tools": [{"type": "computer_use_preview"}]}, "tools[0].type", "computer_use_preview"),
        (
            {"input": [{"type": "additional_tools", "tools": [{"type": "mcp", "authorization": "a"}]}]},
            "input[0].tools[0].type",
            "belongs in 'tools'",
        ),
        ({"input": [{"type": "tool_search_call", "execution": "client"}]}, "input[0].call_id", "Missing"),
        ({"tools": [{"type": "tool_search"}], "tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": [*TOOLS, F | {"name": "n__g"}]}, "tools[3].name", "n__g"),
        ({"tools": [F], "tool_choice": G}, "tool_choice", "'g'"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "Missing"),
        ({"text": {"format": {"type": "json_object"}}, "regex": "a"}, "regex", "text.format"),
        ({"previous_response_id": "r", "conversation": {"id": "c"}}, "conversation", "previous_response_id"),
        ({"background": True, "store": False}, "background", "store"),
        ({"prompt": {"id": "p"}}, "prompt", "cannot honour"),
        ({"n": 2}, "n", "cannot honour"),
        ({"metadata": {"a": []}}, "metadata", "a string"),
    ],
)
def test_bad_input_is_named(fields, param, cause):
    with pytest.raises(InvalidRequest) as caught:
        parse(**fields)
    assert (caught.value.param, cause in caught.value.message) == (param, True)


KEYS = (
    "type role content text id call_id name arguments output summary tools format schema file_data function"
)
WORDS = (
    "message reasoning function_call function_call_output custom namespace allowed_tools user input_file "
    "tool_search tool_search_call tool_search_output additional_tools"
)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 2) | st.sampled_from(WORDS.split()),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4)
    ),
    max_leaves=10,
)


@pytest.mark.slow
@settings(max_examples=150)
@given(st.sampled_from(["input", "tools", "tool_choice", "text", "include", "conversation"]), json_values)
def test_any_json_is_read_or_refused(key, value):
    try:
        order = parse(**{key: value})
    except InvalidRequest as error:
        refusal = error
    else:
        as_messages(None, [item for item in order.items if item["type"] != "item_reference"])
        return
    assert refusal.param.startswith(key)


def test_truncation_gives_up_turns_and_then_steps():
    system = {"role": "developer", "content": "rules"}
    old = ["old", call("1"), "impatient", output("1"), {"role": "assistant", "content": "done"}]
    read = messages(system, *old, "task", call("2"), output("2"), call("3"), output("3"))

    spans = expendable(read)

    assert spans == [range(1, 6), range(7, 9)]
    assert without(read, spans) == messages(system, "task", call("3"), output("3"))


def test_an_output_with_no_call_does_not_stop_truncation():
    assert expendable(messages("old", output("lost"), "new")) == [range(2)]


def test_the_manual_lists_what_is_refused_or_ignored():
    page = (Path(__file__).parents[3] / "docs" / "responses.md").read_text()
    own = (body.HINTS - body.parameters.HINTS) | (
        body.REFUSED.keys() - body.parameters.CHAT_RELAY_ONLY.keys()
    )
    assert own <= set(re.findall(r"`(\w+)`", page))
