"""From a model's events to the response object and its stream."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from herder.api.responses.body import parse_order
from herder.api.responses.custom_input import CustomInput
from herder.api.responses.writer import ResponseWriter
from herder.core.errors import WorkerError
from herder.core.events import REASONING, TEXT, Finish, PartKind, PartStart, PromptEcho, TokenLogprob, Usage
from tests.api.responses.legality import check_stream, parse_stream, written
from tests.api.responses.schema import Schema, check_with_sdk

FUNCTION = {"type": "function", "name": "f"}
TOOLS = [FUNCTION, {"type": "custom", "name": "patch"}]
CALL, CUSTOM = (PartStart(PartKind.TOOL_CALL, "call_1", name) for name in ("f", "patch"))
TOKEN = TokenLogprob(1, b"\xc3", -0.5, (TokenLogprob(2, b"b", float("-inf")),))

pieces = st.lists(
    st.sampled_from(['{"input":"', '"}', "%d", "\n\n", "\0", "\\"]) | st.text(min_size=1), max_size=4
)
parts = st.lists(
    st.tuples(st.sampled_from([TEXT, REASONING, CALL, CUSTOM]), pieces, st.booleans()), max_size=4
)


def script(parts, reason):
    steps = [("begin", 0, PromptEcho())]
    for start, texts, complete in parts:
        steps.append(("open", 0, start))
        for text in texts:
            steps += [("logprobs", 0, [TOKEN]), ("delta", 0, text)]
        steps.append(("close", 0, complete))
    return [*steps, ("finish", 0, Finish(reason))]


def play(steps, ending, stream, **fields):
    order = parse_order(json.dumps({"model": "m", "input": "a", **fields}).encode())
    chunks = []
    writer = ResponseWriter(order, chunks.append if stream else None)
    for name, *arguments in steps:
        getattr(writer, name)(*arguments)
    usage = Usage(5, 3, 2, 1)
    final = (
        writer.failed(usage, WorkerError("It died."))
        if ending == "failed"
        else getattr(writer, ending)(usage)
    )
    writer.conclude(final)
    return parse_stream(b"".join(chunks)) if stream else final


def anonymous(response):
    text = json.dumps(response | {"created_at": 0, "completed_at": response["completed_at"] and 1})
    return re.sub(r"_[0-9a-f]{32}", "", text)


@settings(max_examples=150)
@given(
    parts=parts,
    reason=st.sampled_from(["stop", "length", "tool_calls", "content_filter"]),
    ending=st.sampled_from(["completed", "completed", "failed", "cancelled"]),
    cut=st.integers(0, 30),
    heartbeats=st.lists(st.integers(0, 30), max_size=3),
    top_logprobs=st.integers(0, 1),
)
def test_every_stream_is_legal_and_agrees_with_the_whole_reply(
    parts, reason, ending, cut, heartbeats, top_logprobs
):
    steps = script(parts, reason)[: None if ending == "completed" else cut]
    for at in heartbeats:
        steps.insert(at, ("heartbeat",))
    fields = {"tools": TOOLS, "top_logprobs": top_logprobs, "include": ["reasoning.encrypted_content"]}

    streamed = check_stream(play(steps, ending, True, **fields))

    assert anonymous(streamed) == anonymous(play(steps, ending, False, **fields))
    if ending == "completed":
        cut_call = any(start.call_id and not complete for start, _, complete in parts)
        whole = reason in ("stop", "tool_calls") and not cut_call
        assert streamed["status"] == ("completed" if whole else "incomplete")
        for (start, texts, _), item in zip(parts, streamed["output"], strict=True):
            assert start is CUSTOM or not texts or written(item) == "".join(texts)


@pytest.mark.parametrize("ending", ["completed", "failed", "cancelled"])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {
            "tools": [FUNCTION],
            "tool_choice": {"type": "allowed_tools", "tools": [FUNCTION]},
            "top_logprobs": 1,
            "background": True,
            "include": ["reasoning.encrypted_content"],
            "reasoning": {"effort": "low", "summary": "auto"},
            "text": {"format": {"type": "json_schema", "name": "n", "schema": {"type": "object"}}},
        },
    ],
)
def test_events_follow_the_open_responses_schema(shared_data, ending, fields):
    schema = Schema(shared_data)
    steps = script(
        [(REASONING, ["a"], True), (TEXT, ["b"], True), (CALL, ["{}"], ending == "completed")], "stop"
    )

    for event in play(steps, ending, True, **fields):
        schema.check_event(event)


@pytest.mark.parametrize("ending", ["completed", "failed", "cancelled"])
def test_events_follow_the_types_of_the_sdk(ending):
    tools = [*TOOLS, {"type": "namespace", "name": "n", "tools": [FUNCTION]}]
    said = [
        (REASONING, ["a"], True),
        (TEXT, ["b"], True),
        (CALL, [], True),
        (CUSTOM, ['{"input":"x"}'], True),
    ]

    for event in play(script(said, "stop"), ending, True, tools=tools, top_logprobs=1):
        assert check_with_sdk(event).type == event["type"]


@pytest.mark.parametrize("thought", [[], ["hm"]])
def test_the_logprobs_of_an_answer_leave_out_the_markers_before_it(thought):
    def tokens(*pieces):
        return [("logprobs", 0, [TokenLogprob(1, piece, -0.5)]) for piece in pieces]

    steps = [*tokens(b"<think>")]
    for text in thought:
        steps += [*tokens(text.encode()), ("open", 0, REASONING), ("delta", 0, text)]
    steps += [*tokens(b"</think>"), ("close", 0), *tokens(b"\n\n", b"th\xc3", b"\xa9")]
    steps += [("open", 0, TEXT), ("delta", 0, "thé"), *tokens(b"\n", b"x"), ("delta", 0, "\nx"), ("close", 0)]

    [part] = play(steps, "completed", False, top_logprobs=1)["output"][-1]["content"]

    assert [bytes(each["bytes"]) for each in part["logprobs"]] == [b"th\xc3", b"\xa9", b"\n", b"x"]


def custom_input(chunks):
    reader = CustomInput()
    return [*map(reader.feed, chunks), reader.flush()]


@given(text=st.text(), ascii=st.booleans(), size=st.integers(1, 9))
def test_custom_input_streams_however_it_is_split(text, ascii, size):
    arguments = json.dumps({"input": text}, ensure_ascii=ascii)

    *streamed, rest = custom_input([arguments[at : at + size] for at in range(0, len(arguments), size)])

    assert ("".join(streamed), rest) == (text, "")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ('{"patch": "a\\nb"}', "a\nb"),
        ('{"why": 1, "input": "a"}', "a"),
        ('"a"', "a"),
        ("*** Begin Patch", "*** Begin Patch"),
        ('{"a": 1, "b": 2}', '{"a": 1, "b": 2}'),
        ("{}", ""),
        ('{"input": "\\d+ \\ud83d!"}', "\\d+ \N{REPLACEMENT CHARACTER}!"),
    ],
)
def test_custom_input_in_another_shape_is_not_lost(arguments, text):
    assert "".join(custom_input([arguments])) == "".join(custom_input(arguments)) == text
