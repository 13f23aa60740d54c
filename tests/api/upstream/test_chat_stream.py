import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat import ChatCompletionChunk

from herder.api.sse import DONE
from herder.api.upstream.base import ErrorEvent
from herder.api.upstream.chat_stream import ChunkReader
from herder.api.upstream.messages_stream import MessagesReader
from herder.core.errors import WorkerError
from herder.core.events import Usage
from herder.core.request import Decoding, Request


class Transcript:
    """Fails on events that come out of order."""

    def __init__(self):
        self.parts, self.tokens, self.begun, self.ends, self.opened = [], [], {}, {}, {}

    def begin(self, choice, prompt):
        assert choice not in self.begun
        self.begun[choice] = prompt

    def open(self, choice, part):
        assert choice in self.begun.keys() - self.opened.keys() - self.ends.keys()
        self.opened[choice] = [part.name or part.kind.value, ""]

    def delta(self, choice, text):
        assert text
        self.opened[choice][1] += text

    def logprobs(self, choice, entries):
        self.tokens += entries

    def close(self, choice, complete=True):
        self.parts.append((*self.opened.pop(choice), complete))

    def finish(self, choice, finish):
        assert choice in self.begun.keys() - self.opened.keys() - self.ends.keys()
        self.ends[choice] = finish


def chunk(delta=None, finish=None, index=0, **more):
    choice = {"index": index, "delta": delta or {}, "finish_reason": finish, **more}
    return {"id": "c", "object": "chat.completion.chunk", "created": 0, "model": "m", "choices": [choice]}


def call(index=None, id=None, **function):
    return chunk({"tool_calls": [{"index": index, "id": id, "function": function}]})


def ending(piece, reason):
    return piece | {"choices": [piece["choices"][0] | {"finish_reason": reason}]}


def read(*chunks, **fields):
    transcript = Transcript()
    reader = ChunkReader(Request(model="m", **fields), transcript)
    for each in chunks:
        reader.feed(b": comment\n\ndata: %b\n\n" % json.dumps(each).encode())
    reader.feed(DONE)
    return reader, transcript


@pytest.mark.slow
@given(st.lists(st.dictionaries(st.text(max_size=3), st.just({})), min_size=1, max_size=3), st.randoms())
def test_calls_come_out_whole_however_their_deltas_interleave(values, random):
    texts = [json.dumps(value) for value in values]
    queues = [
        [call(at, f"id{at}", name=f"f{at}"), *(call(at, arguments=piece) for piece in text)]
        for at, text in enumerate(texts)
    ]
    queues.append([chunk({"content": piece}) for piece in "abc"])
    turns = [queue for queue in queues for _ in queue]
    random.shuffle(turns)
    chunks = [*(queue.pop(0) for queue in turns), chunk(finish="tool_calls")]
    for each in chunks:
        ChatCompletionChunk.model_validate(each)

    _, seen = read(*chunks)

    assert "".join(text for name, text, _ in seen.parts if name == "text") == "abc"
    calls = sorted(part for part in seen.parts if part[0] != "text")
    assert calls == [(f"f{at}", text, True) for at, text in enumerate(texts)]


texts = st.sampled_from(["", " ", "a", '"', "é\n", '"content": "x"'])
deltas = st.dictionaries(st.sampled_from(["content", "reasoning", "reasoning_content"]), texts, max_size=2)
calls = st.builds(call, id=st.uuids().map(str), name=st.just("f"), arguments=st.sampled_from(["{}", "{"]))


@pytest.mark.slow
@given(st.lists(deltas.map(chunk) | texts.map(lambda text: chunk({"content": text})) | calls, max_size=12))
def test_chunks_read_one_by_one_give_what_they_give_together(chunks):
    events = [b"data: %b\n\n" % json.dumps(each).encode() for each in (*chunks, chunk(finish="stop"))]
    results = []

    for reads in (events, [b"".join(events)]):
        seen = Transcript()
        reader = ChunkReader(Request(model="m"), seen)
        for each in reads:
            reader.feed(each)
        reader.feed(DONE)
        results.append((seen.parts, seen.ends, reader.usage()))

    assert results[0] == results[1]


def test_a_second_call_streams_as_soon_as_the_first_is_whole():
    _, seen = read(call(0, "a", name="f", arguments="{}"), call(1, "b", name="g", arguments='{"x'))

    assert (seen.parts, seen.opened) == ([("f", "{}", True)], {0: ["g", '{"x']})


@pytest.mark.parametrize(
    "chunks",
    [
        [call(0, "a", name="f", arguments='{"x":1}'), call(0, "b", name="g", arguments="{}")],
        [call(name="f", arguments={"x": 1}), call(name="g")],
        [call(0, "a", arguments='{"x"'), call(0, name="f", arguments=":1}"), call(1, "b", name="g")],
        [
            call(0, "a", name="f", arguments='{"x"'),
            call(0, "a", name="f", arguments=":1}"),
            call(1, name="g"),
        ],
        [
            ending(call(0, "a", name="f", arguments='{"x":1}'), "tool_calls"),
            ending(call(1, "b", name="g", arguments="{}"), "tool_calls"),
        ],
    ],
    ids=["one index", "no index or id", "late name", "repeated name", "a finish reason each"],
)
def test_the_ways_in_which_upstreams_send_calls(chunks):
    _, seen = read(*chunks, chunk(finish="stop"))

    assert (seen.parts, seen.ends[0].reason) == ([("f", '{"x":1}', True), ("g", "{}", True)], "tool_calls")


def test_a_call_may_follow_a_stop():
    _, seen = read(chunk({"content": "a"}, "stop"), call(0, "a", name="f"), chunk(finish="tool_calls"))

    assert (seen.parts, seen.ends[0].reason) == ([("text", "a", True), ("f", "{}", True)], "tool_calls")


def test_output_after_a_finish_reason_needs_another():
    reader, seen = read(chunk({"content": "a"}, "stop"), chunk({"content": "b"}))

    assert (reader.finished, seen.ends) == (False, {})


@pytest.mark.parametrize(
    "stray",
    [
        call(0, arguments=""),
        chunk({"content": "\n"}),
        chunk({"content": "!"}, "stop"),
        ending(call(0, "a", name="f", arguments="{}"), "tool_calls"),
    ],
)
def test_padding_or_a_repeat_after_a_finish_reason_changes_nothing(stray):
    reader, seen = read(call(0, "a", name="f", arguments="{}"), chunk({"content": "!"}, "stop"), stray)

    assert (reader.finished, seen.parts) == (True, [("f", "{}", True), ("text", "!", True)])


def test_a_finish_reason_is_not_taken_back_by_an_empty_chunk():
    _, seen = read(chunk({"content": "a"}, "length"), chunk({"content": ""}, "stop"))

    assert seen.ends[0].reason == "length"


def test_a_completion_that_goes_on_after_its_end_is_a_failure():
    with pytest.raises(WorkerError):
        read(chunk(finish="stop", text="a"), chunk(text="b"), prompts=["a"])


def test_a_name_may_come_in_pieces_until_its_arguments_begin():
    _, seen = read(
        call(0, "a", name="get_", arguments=""),
        call(1, "b", name="put_"),
        call(0, name="weather", arguments="{}"),
        call(1, "b", name="time"),
        chunk(finish="tool_calls"),
    )

    assert seen.parts == [("get_weather", "{}", True), ("put_time", "{}", True)]
    with pytest.raises(WorkerError, match="name"):
        read(call(0, "a", name="get_", arguments="{"), call(0, name="weather", arguments="}"))


def test_content_may_be_a_list_of_parts():
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}

    _, seen = read(
        chunk({"content": [thought]}),
        chunk({"content": [thought, {"type": "text", "text": "a"}, {"type": "text", "text": ""}]}),
        chunk({"content": "b"}, "stop"),
    )

    assert seen.parts == [("reasoning", "hmhm", True), ("text", "ab", True)]


def test_a_messages_stream_may_go_on_after_a_stop_reason_too():
    seen = Transcript()
    reader = MessagesReader(Request(model="m"), seen)

    for event in (
        {"type": "content_block_delta", "delta": {"text": "a"}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
        {"type": "content_block_start", "content_block": {"type": "tool_use", "id": "a", "name": "f"}},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}},
        {"type": "message_stop"},
    ):
        reader.feed(b"data: %b\n\n" % json.dumps(event).encode())

    assert (seen.parts, seen.ends[0].reason) == ([("text", "a", True), ("f", "{}", True)], "tool_calls")


@pytest.mark.parametrize("reason", ["length", "tool_calls"])
def test_a_call_with_unfinished_arguments_is_never_complete(reason):
    _, seen = read(call(0, "a", name="f", arguments='{"x":'), chunk(finish=reason))

    assert seen.parts == [("f", '{"x":', False)]


@pytest.mark.parametrize("thought", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize(("key", "value"), [("stop_reason", ";"), ("matched_stop", ";"), ("matched_stop", 2)])
def test_thoughts_logprobs_the_matched_stop_and_usage(thought, key, value):
    token = {"token": "a", "logprob": float("-inf"), "top_logprobs": [{"token": "b", "logprob": -1}]}
    usage = {"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 8}}

    reader, seen = read(
        chunk({thought: "hm"}),
        chunk({"content": "a"}, "stop", logprobs={"content": [token]}, **{key: value}),
        {"choices": [], "usage": usage},
        decoding=Decoding(stop=(";",)),
    )

    assert seen.parts == [("reasoning", "hm", True), ("text", "a", True)]
    assert (seen.tokens[0].piece, seen.tokens[0].alternatives[0].logprob) == (b"a", -1)
    assert (seen.ends[0].matched, reader.usage()) == (";" if value == ";" else None, Usage(9, 2, 8))


def test_a_stream_is_finished_only_when_every_choice_is():
    reader, seen = read(chunk(finish="stop", text="x", index=1), prompts=["a", "b"])

    assert (reader.finished, seen.parts, seen.begun[1].text) == (False, [("text", "x", True)], "b")


def test_an_opening_role_commits_to_nothing():
    assert not read(chunk({"role": "assistant", "content": ""}))[0].begun


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (chunk(finish="abort"), WorkerError),
        (chunk({"content": 5}), WorkerError),
        (chunk({"content": [{"type": "image_url"}]}), WorkerError),
        (chunk({"content": "a"}, index=1), WorkerError),
        ({"error": {"message": "no"}}, ErrorEvent),
    ],
)
def test_what_is_no_answer_is_a_failure(bad, error):
    with pytest.raises(error):
        read(chunk({"content": "a"}), bad)
