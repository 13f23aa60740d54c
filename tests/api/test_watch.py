import json
import math
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from herder.api import openai_relay
from herder.core.events import Usage
from tests.api.harness import DIALECTS, TRICKY_TEXT, USAGE, parse, play, scripts

DONE = b"data: [DONE]\n\n"
STYLES = st.fixed_dictionaries(
    {
        "separators": st.sampled_from([(",", ":"), (", ", ": "), (" , ", " : ")]),
        "sort_keys": st.booleans(),
        "prefix": st.sampled_from(["data: ", "data:"]),
        "newline": st.sampled_from(["\n", "\r\n"]),
    }
)


def event(value, prefix="data: ", newline="\n", **spacing):
    return (prefix + (value if value == "[DONE]" else json.dumps(value, **spacing)) + newline * 2).encode()


def chunk(text="", reason=None, index=0):
    return {"choices": [{"index": index, "delta": {"content": text}, "finish_reason": reason}]}


def result(text="", reason=None, index=0):
    return {"text": text, "meta_info": {"finish_reason": reason and {"type": reason}}, "index": index}


def watch_of(dialect, n=1):
    fields = {"sampling_params": {"n": n}} if dialect == "generate" else {"n": n}
    return DIALECTS[dialect].watch(parse(dialect, **fields).request)


def scan_in_pieces(watch, events, data):
    cuts = sorted(data.draw(st.sets(st.integers(0, len(events)))) | {0, len(events)})
    return b"".join(watch.scan(b"".join(events[start:end])) for start, end in pairwise(cuts))


@settings(max_examples=200)
@given(
    dialect=st.sampled_from(["chat", "generate"]),
    n=st.integers(1, 2),
    texts=st.lists(TRICKY_TEXT, max_size=6),
    ending=st.sampled_from(["proper", "cut", "no marker", "early marker", "error"]),
    style=STYLES,
    data=st.data(),
)
def test_the_verdict_is_the_same_for_any_text_spacing_and_split(dialect, n, texts, ending, style, data):
    piece = result if dialect == "generate" else chunk
    values = [piece(text, index=position % n) for position, text in enumerate(texts)]
    # The first choice finishing twice must not stand in for the second.
    values += [piece(reason="stop")] * 2 * (n - 1)
    if ending in ("proper", "no marker"):
        values.append(piece(reason="length", index=n - 1))
    pieces = len(values)
    if ending == "error":
        values.append({"error": {"message": "boom"}})
    events = [event(value, **style) for value in values]
    events.insert(data.draw(st.integers(0, len(events))), b": ping\n\n")
    marker = [] if ending in ("cut", "no marker") else [event("[DONE]", **style)]

    watch = watch_of(dialect, n)
    forwarded = scan_in_pieces(watch, events + marker, data)
    assert forwarded == b"".join(events + marker if ending == "proper" else events)
    assert (watch.finished, watch.failed) == (ending in ("proper", "error"), ending == "error")
    assert watch.usage() == Usage(completion_tokens=pieces)


@settings(max_examples=30)
@given(st.sampled_from(["chat", "completions"]), scripts(), st.data())
def test_herders_own_streams_end_properly_with_their_usage(dialect, script, data):
    n, events = script
    output = play(dialect, events, n=n, stream=True, stream_options={"include_usage": True})
    watch = watch_of(dialect, n)
    assert scan_in_pieces(watch, output.writes, data) == output.stream
    assert (watch.finished, watch.failed, watch.usage()) == (True, False, USAGE)


@pytest.mark.parametrize(
    "failure",
    [
        event({"error": "boom"}),
        event({"object": "error", "message": "boom"}),
        event(chunk(reason="abort")),
        event(chunk(reason="error")),
        b"event: error\ndata: boom\n\n",
        b"event: error\n" + event(chunk("a")),
    ],
)
def test_a_workers_own_failure_is_forwarded_without_the_end_marker(failure):
    watch = watch_of("chat")
    watch.scan(event(chunk("a")))
    assert watch.scan(failure) + watch.scan(DONE) == failure
    # A choice that the worker gave up on still needs an error event, which an SDK raises on.
    assert (watch.finished, watch.failed) == (b'"finish_reason": "' not in failure, True)


@pytest.mark.parametrize(
    "last",
    [
        event({**chunk(reason="stop"), "error": None, "logprob": -math.inf}),
        event(chunk("\ud83d", "stop")),
        b'data: {"choices":\ndata: [{"finish_reason":"stop"}]}\n\n',
        b"data: not JSON\n\n" + event(chunk(reason="stop")),
    ],
)
def test_an_oddly_written_finish_still_counts(last):
    watch = watch_of("chat")
    watch.scan(event(chunk("a")))
    assert watch.scan(last + DONE) == last + DONE
    assert (watch.finished, watch.failed) == (True, False)


def test_an_end_marker_that_lacks_its_blank_line_counts():
    watch = watch_of("chat")
    watch.scan(event(chunk(reason="stop")))
    assert watch.scan(b"data: [DONE]") == b"data: [DONE]"
    assert watch.finished


def test_a_finish_in_a_chunk_of_several_choices_is_seen():
    watch = watch_of("chat", n=2)
    watch.scan(event(chunk("a", index=1)))
    watch.scan(event({"choices": chunk(reason="stop")["choices"] + chunk("b", index=1)["choices"]}))
    watch.scan(event(chunk(reason="stop", index=1)) + DONE)
    assert watch.finished


def test_an_error_between_ordinary_chunks_is_seen():
    watch = watch_of("chat")
    watch.scan(event(chunk("a")))
    watch.scan(event(chunk("b")) + event({"error": "boom"}) + event(chunk("c")))
    assert watch.failed


def test_ordinary_chunks_are_not_parsed(monkeypatch):
    watch = watch_of("chat")
    watch.scan(event(chunk()))
    monkeypatch.delattr(openai_relay, "decode_reply")
    watch.scan(event(chunk("a")))
    watch.scan(event(chunk("b")) + event(chunk("c")))
    assert watch.usage().completion_tokens == 4


def test_generate_usage_is_each_choices_latest():
    watch = watch_of("generate", n=2)
    for index, tokens in ((0, 1), (1, 1), (0, 5)):
        meta = {"prompt_tokens": 10, "completion_tokens": tokens, "cached_tokens": 4}
        watch.scan(event({"meta_info": meta, "index": index}))
    assert watch.usage() == Usage(10, 6, 4)
