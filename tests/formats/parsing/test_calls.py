import json

import pytest

from herder.core.request import ToolChoice
from tests.formats.parsing.examples import ARGS, NAMED, XML, arguments, grammar, parse, start, stream, tool

QWEN = grammar("qwen", "qwen3")
QWEN_XML = grammar("qwen_xml", "qwen3")
CALL = f"<tool_call>\n{NAMED}\n</tool_call>"
TIDE = ("tide", ARGS, True)


def xml(name, key, value):
    return (
        f"<tool_call>\n<function={name}>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"
    )


def test_a_string_keeps_its_indentation_and_final_newline():  # Field case 1
    assert arguments(QWEN_XML, xml("edit", "old", "\t\tpass\n")) == {"old": "\t\tpass\n"}


def test_the_last_closing_tag_may_be_missing():  # Field case 2
    text = "<tool_call>\n<function=grep>\n<parameter=pattern>\nTODO\n</function>\n</tool_call>"
    assert parse(QWEN_XML, text) == [("grep", '{"pattern":"TODO"}', True)]


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (r"\ud83e\uddea", "🧪"),
        (r"a\ud83e", "a\ufffd"),
        (r"\uddea\ud83e\n", "\ufffd\ufffd\n"),
        (r"\ud83e\ud83e\uddea\ud83e\u00e9", "\ufffd🧪\ufffdé"),
    ],
)
@pytest.mark.parametrize("quote", "\"'")
def test_half_a_surrogate_pair_is_replaced(written, read, quote):
    text = f'<tool_call>{{"name":"write","arguments":{{"body":{quote}{written}{quote}}}}}</tool_call>'
    assert arguments(QWEN, text) == {"body": read}


def test_a_cut_off_call_is_incomplete():  # Field case 3
    text = '<tool_call>{"name":"write","arguments":{"path":"a.py","body":"def f('
    assert parse(QWEN, text, cut_off=True) == [("write", '{"path":"a.py","body":"def f(', False)]
    parser, _ = start(QWEN)
    parser.feed(CALL + text)
    parser.finish()
    assert not parser.called_tools


@pytest.mark.parametrize(
    "block",
    [
        "```\n{}\n```",
        "```xml\n{}\n```",
        "~~~\n{}\n~~~",
        "````\n```\n{}\n```\n````",
        "- ```\n  {}\n  ```",
        "```text\nWrap code in ```\n{}\n```",
        "`{}`",
    ],
)
def test_a_quoted_call_is_text_and_a_later_one_is_real(block):  # Field case 4
    example = '<tool_call>{"name":"delete_branch","arguments":{"name":"main"}}</tool_call>'
    text = f"The format is:\n{block.format(example)}\nDone."
    assert parse(QWEN, text) == [("text", text, True)]
    assert parse(QWEN, f"{text}\n{CALL}") == [("text", text, True), TIDE]


@pytest.mark.parametrize("text", ["See `a.py`", "```\nls\n```", "```ls``` works\nso", "5` tall\nso"])
def test_closed_code_does_not_hide_a_call(text):
    assert parse(QWEN, text + CALL) == [("text", text, True), TIDE]


@pytest.mark.parametrize(
    "body",
    [
        "<job><parameter>7</parameter></job>",
        "<function><parameter>7</parameter></function>",
        "a\n</parameter>\nb",
        "</tool_call></think>```",
    ],
)
def test_a_value_may_hold_the_closing_tags(body):  # Field case 5
    assert arguments(QWEN_XML, xml("write", "body", body)) == {"body": body}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ("string", "12", "12"),
        ("string", '"quoted"', '"quoted"'),
        ("string", "", ""),
        ("integer", " 12 ", 12),
        ("integer", "twelve", "twelve"),
        ("number", "NaN", "NaN"),
        ("boolean", "True", True),
        ("object", "{'k': [1, None, 'x']}", {"k": [1, None, "x"]}),
        ("array", "[1, 2", "[1, 2"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "n" * 99, "n" * 99),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, str([1] * 40), [1] * 40),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/properties/other"}, "1", "1"),
        ({"$ref": "#/properties/x"}, "1", 1),
        ({"type": 7, "anyOf": 3}, "007", "007"),
        ({}, "[1]", [1]),
    ],
)
def test_a_tagged_value_takes_its_type_from_the_schema(schema, text, value):
    tools = [tool("f", x=schema, other="string")]
    assert json.dumps(arguments(QWEN_XML, xml("f", "x", text), tools=tools)) == json.dumps({"x": value})


@pytest.mark.parametrize(
    ("envelope", "value"),
    [
        ('{"arguments": {"a": 1}, "name": "tide"}', {"a": 1}),
        ('{"name": "tide"}', {}),
        ('{"name": "tide", "arguments": null}', {}),
        ('{"name": "tide", "arguments": "{\\"a\\": 1}"}', {"a": 1}),
        ('{"name": "tide", "arguments": {"a": [1,],}}', {"a": [1]}),
        ('{"name": "tide", "arguments": {"a": "x\ny\\d\\u00e9\\u12"}}', {"a": "x\ny\\dé\\u12"}),
        ("{'name': 'tide', 'arguments': {'a': True, b: 'it\\'s \"so\"'}}", {"a": True, "b": 'it\'s "so"'}),
        ('{"name": "tide", "arguments": {"a": "</tool_call>"}', {"a": "</tool_call>"}),
        ('{"name": "tide", "arguments": {"a": 1}}}', {"a": 1}),
    ],
)
def test_slips_in_json_are_repaired(envelope, value):
    assert arguments(QWEN, f"<tool_call>\n{envelope}\n</tool_call>") == value


def test_python_literals_become_json():
    call = "[tide(a='\\x41\\/', b=(1, .5, -2.), c='''x'y\n''', d={1: None},)]"
    expected = {"a": "A\\/", "b": [1, 0.5, -2.0], "c": "x'y\n", "d": {"1": None}}
    assert arguments(grammar("pythonic"), call) == expected


def test_arguments_past_repair_leave_the_call_incomplete_and_the_rest_as_text():
    parts = parse(QWEN, '<tool_call>{"name":"tide","arguments":{"port":Brest}}</tool_call>')
    assert parts == [("tide", '{"port":', False), ("text", "Brest}}</tool_call>", True)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen", "Wrap it in <tool_call> tags.\n\n"),
        ("qwen", '<tool_call>{"city": "Brest"}</tool_call>'),
        ("qwen", '<tool_call>{"name": "tide", "port": "Brest"}</tool_call>'),
        ("qwen", "a <tool_c"),
        ("qwen", " \n"),
        ("qwen_xml", "<tool_call>\n<function=tide> is the start"),
        ("json", '{"name": "Ada", "arguments": {}}'),
        ("json", '[{"name": "tide"}, {"a": {"b": []}}]'),
        ("pythonic", "[print(x=1)] and [tide(x) for x in y]"),
    ],
)
def test_what_only_looks_like_a_call_comes_back_whole(name, text):
    assert parse(grammar(name), text) == [("text", text, True)]


def test_a_marked_call_may_name_an_unknown_tool():
    assert parse(QWEN, CALL, tools=[tool("other")]) == [TIDE]


def test_a_call_outside_the_allowed_set_is_text():
    assert parse(QWEN, CALL, choice=ToolChoice(names=("grep",))) == [("text", CALL, True)]


def test_a_missing_opening_marker_is_forgiven_for_a_declared_tool():
    assert parse(QWEN_XML, XML.removeprefix("<tool_call>\n")) == [TIDE]


def test_without_parallel_calls_the_reply_stops_at_the_second():
    choice = ToolChoice(parallel=False)
    assert parse(QWEN, f"{CALL}\n{CALL}\nMore.", choice=choice) == [TIDE]
    parser, _ = start(QWEN, choice=choice)
    parser.feed(CALL)
    assert not parser.stopped
    parser.feed(CALL)
    assert parser.stopped


def test_special_tokens_never_show():
    mistral = grammar("mistral", hidden=["[TOOL_CALLS]", "[ARGS]"])
    assert parse(mistral, "a[ARGS]b[TOOL_CALLS]c[ARGS]d") == [("text", "abcd", True)]


@pytest.mark.parametrize(
    ("name", "before", "piece", "after"),
    [
        ("qwen", '<tool_call>{"name":"write","arguments":{"body":"', 'a<b \\"c\\"\\n', '"}}</tool_call>'),
        ("qwen", '<tool_call>{"arguments":{"body":"', "some words", '"},"name":"write"}</tool_call>'),
        (
            "qwen_xml",
            "<tool_call><function=write><parameter=body>",
            "x</parameter>\n",
            "</function></tool_call>",
        ),
        ("qwen_xml", "<think>", "<tool_call><function=write><parameter=body>", ""),
        ("qwen", "", "<tool_call>{ ", ""),
    ],
)
def test_the_text_kept_for_matching_stays_small(name, before, piece, after):
    """Each feed then costs time in proportion to its own length, however long the argument is."""
    parser, events = start(grammar(name, "qwen3"))
    parser.feed(before)
    for _ in range(2000):
        parser.feed(piece)
        assert len(parser._cursor.text) < 200
    parser.feed(after)
    parser.finish()
    assert sum(len(text) for _, text, _ in events.parts) > 1500 * len(piece)


def test_nesting_past_the_limit_breaks_only_the_call():
    [(name, _, complete), *_] = stream(QWEN, ['<tool_call>{"name":"tide","arguments":{"a":' + "[" * 5000])
    assert (name, complete) == ("tide", False)
