from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from herder.api.sse import EventSplitter, split_events
from herder.core.errors import WorkerError

EVENTS = st.sampled_from(
    [b"data: a\n\n", b"data: b\r\n\r\n", b"event: e\r\ndata: c\r\n\r\n", b": d\nid: 1\n\n"]
)


@given(st.lists(EVENTS, max_size=5), st.sampled_from([b"", b"data: cut", b"data: cut\r\n\r"]), st.data())
def test_each_event_comes_whole_as_soon_as_its_last_byte_does(events, rest, data):
    stream = b"".join(events) + rest
    boundaries = [len(b"".join(events[:count])) for count in range(len(events) + 1)]
    splitter = EventSplitter()
    given_out = b""
    for start, end in pairwise(sorted(data.draw(st.sets(st.integers(0, len(stream)))) | {0, len(stream)})):
        given_out += splitter.feed(stream[start:end])
        assert given_out == stream[: max(at for at in boundaries if at <= end)]
    assert splitter.rest() == rest
    assert [event for event, _, _ in split_events(given_out)] == events


def test_a_read_that_ends_on_a_boundary_is_not_copied():
    read = b"data: a\n\ndata: b\n\n"
    assert EventSplitter().feed(read) is read


def test_a_blank_line_completes_the_rest():
    splitter = EventSplitter()
    splitter.feed(b"data: [DONE]")
    assert splitter.rest() == b"data: [DONE]"
    assert splitter.feed(b"\n\n") == b"data: [DONE]\n\n"


def test_only_an_unfinished_event_counts_against_the_limit():
    splitter = EventSplitter(limit=16)
    assert splitter.feed(b"data: a\n\n" * 9 + b"data: ") == b"data: a\n\n" * 9
    assert splitter.feed(b"a" * 10) == b""
    with pytest.raises(WorkerError, match="more than 16 bytes"):
        splitter.feed(b"a")


@given(st.lists(st.sampled_from([b"\n", b"\r", b"data:", b"a"])).map(b"".join))
def test_splitting_loses_no_byte(stream):
    assert b"".join(event for event, _, _ in split_events(stream)) == stream
