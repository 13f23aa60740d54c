import json
from pathlib import Path

import pytest

from herder.formats.parsing.catalog import (
    THOUGHT_ALIASES,
    THOUGHT_FORMATS,
    TOOL_ALIASES,
    TOOL_FORMATS,
    thought_format,
    tool_format,
)
from tests.formats.parsing.examples import (
    ARGS,
    CALLS,
    THOUGHTS,
    arguments,
    grammar,
    parse,
    start,
    stream,
    tool,
)

TIDE = ("tide", ARGS, True)


def test_every_format_has_an_example():
    assert {id(tool_format(name)) for name, _ in CALLS} == set(map(id, TOOL_FORMATS.values()))
    assert {thought_format(name) for name, _ in THOUGHTS} == set(THOUGHT_FORMATS.values())


@pytest.mark.parametrize(("name", "call"), CALLS)
def test_a_call_is_read_alone_and_between_text(name, call):
    syntax = grammar(name)
    assert parse(syntax, call) == [TIDE]
    parts = stream(syntax, f"Let me look.\n{call}\n{call}\nWait.")
    assert parts == [("text", "Let me look.", True), TIDE, TIDE, ("text", "Wait.", True)]


@pytest.mark.parametrize(("name", "call"), CALLS)
def test_a_string_argument_streams_before_it_ends(name, call):
    parser, events = start(grammar(name))
    parser.feed(call[: call.index("Brest") + 3])
    assert (events.start.name, "".join(events.deltas)) == ("tide", '{"port":"Bre')


@pytest.mark.parametrize(("name", "call"), CALLS)
def test_a_call_cut_off_anywhere_never_looks_finished(name, call):
    syntax = grammar(name)
    for end in range(1, call.index("Brest") + len("Brest") + 1):
        assert not any(complete for _, _, complete in stream(syntax, [call[:end]], cut_off=True))


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_each_format_reads_what_it_spells(name):
    values = {"s": ' a "b"\\n\n\t<é>🧪 ', "n": -2.5, "b": False, "o": {"k": [1, None, "x"]}, "digits": "12"}
    tools = [tool("a.b-c", s="string", n="number", b="boolean", o="object", digits="string"), tool("now")]
    calls = [("a.b-c", values), ("now", {})]
    for syntax in TOOL_FORMATS[name].syntaxes:
        parts = stream(grammar(name), syntax.spell(calls), tools=tools)
        assert [(called, json.loads(text)) for called, text, _ in parts] == calls


@pytest.mark.parametrize("value", ["a < b\n", "</param></function>", "x[y[0]]>1", "]]></param>!", "12", ""])
def test_a_cdata_section_holds_its_text_as_written(value):
    call = f'<function name="tide"><param name="new"><![CDATA[{value}]]></param><param name="days">2</param>'
    assert arguments(grammar("minicpm5"), call + "</function>") == {"new": value, "days": 2}


@pytest.mark.parametrize(("name", "text"), THOUGHTS)
def test_a_thought_is_split_from_the_answer(name, text):
    parts = parse(grammar(reasoning=name), text, thinking=thought_format(name).is_open_after(""))
    assert parts == [("reasoning", "hm", True), ("text", "Noon.", True)]


def test_the_docs_name_every_parser():
    page = (Path(__file__).parents[3] / "docs" / "tools.md").read_text()
    names = [*TOOL_FORMATS, *TOOL_ALIASES, *THOUGHT_FORMATS, *THOUGHT_ALIASES]
    assert [name for name in names if f"`{name}`" not in page] == []


def test_passthrough_parses_nothing():
    text = "<think>hm</think>\n" + CALLS[2][1] + "\n"
    assert parse(grammar(), text) == [("text", text, True)]


def test_names_are_read_as_people_type_them():
    assert tool_format(" Qwen_Coder ") is TOOL_FORMATS["qwen_xml"]
    with pytest.raises(LookupError, match=r"no tool-call parser named 'qwem'.*qwen_xml"):
        tool_format("qwem")


@pytest.mark.parametrize(
    ("name", "reply", "parts"),
    [
        ("functionary", f"tide\n{ARGS}", [TIDE]),
        ("functionary", f"all\nOne moment.>>>tide\n{ARGS}", [("text", "One moment.", True), TIDE]),
        ("functionary", "It is noon.", [("text", "It is noon.", True)]),
        ("inkling", f'tide<|content_invoke_tool_json|>{{"name":"tide","args":{ARGS}}}', [TIDE]),
    ],
)
def test_a_reply_may_finish_the_marker_that_the_prompt_began(name, reply, parts):
    assert parse(grammar(name), reply) == parts
