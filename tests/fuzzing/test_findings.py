"""Inputs that once broke a parser. Each `check` also applies its target's oracle."""

import pytest

from fuzz.targets import descriptors, grpc, http1, multipart, server, sse, zmq
from herder.core.errors import WorkerError
from herder.net.endpoint import NetworkError
from herder.net.http2 import END_HEADERS, HEADERS, frame
from herder.wire.descriptor import Descriptor
from herder.wire.zmq_arrays import pack, unpack

FORM = b"multipart/form-data; boundary=b\n--b\r\nContent-Disposition: form-data; %b\r\n\r\n%b--b--"


@pytest.mark.parametrize("more", [b"H", b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nstale", http1.PLAIN])
def test_bytes_after_a_reply_never_reach_the_next_request(more):
    assert http1.check(http1.PLAIN + more) == http1.check(http1.PLAIN)


def test_an_interim_reply_leaves_no_headers():
    hints = b"HTTP/1.1 103 Early Hints\r\ncontent-type: text/html\r\n\r\n"
    assert http1.check(hints + http1.PLAIN) == http1.check(http1.PLAIN)


def test_a_refusal_that_is_never_sent_does_not_keep_its_connection():
    last = b"POST / HTTP/1.1\r\nContent-Encoding: br\r\n\r\n"
    assert server.check(last + b"GET / HTTP/1.1\r\nHost: x\r\nHost: y\r\n\r\n") == ["refused"]


@pytest.mark.parametrize("block", [b"\x00", b"\x41", b"\x00\x01a", b"\x0f"])
def test_a_header_block_that_stops_inside_a_field_fails_the_connection(block):
    failed = [], NetworkError, "it does not follow HTTP/2 (a header block is malformed)"
    assert grpc.check(frame(HEADERS, END_HEADERS, 1, block)) == [failed, failed]


def read(reader, stream):
    outcome = sse.check(sse.seed(reader, stream))
    return outcome if outcome is WorkerError else outcome[1][0]


def test_a_repeated_token_keeps_each_of_its_ids():
    stream = sse.chunk({}, prompt_token_ids=[1]) + sse.chunk({"content": "a"}, token_ids=[5]) * 3
    assert read("token ids", stream)[2] == [5, 5, 5]


@pytest.mark.parametrize("start", [b"data:  \n\n", b"data: \r\n\n", b"\xef\xbb\xbf"])
def test_an_empty_event_or_a_byte_order_mark_costs_no_text(start):
    assert read("chat", start + sse.chunk({"content": "a"}, "stop"))[0] == [("text", "a", True)]


@pytest.mark.parametrize(
    ("reader", "stream"),
    [
        ("chat", sse.chunk({"content": "aHALF"}, "stop")),
        (
            "messages",
            sse.event("d", delta={"text": "aHALF"}) + sse.event("d", delta={"stop_reason": "end_turn"}),
        ),
    ],
)
def test_half_a_surrogate_pair_from_a_worker_is_replaced(reader, stream):
    assert read(reader, stream.replace(b"HALF", b"\\ud83e"))[0] == [("text", "a\ufffd", True)]


def test_a_tool_use_block_needs_a_name():
    assert read("messages", sse.event("start", content_block={"type": "tool_use"})) is WorkerError


@pytest.mark.parametrize("parameters", [b"name*=a; name*0=b", b"name*" + b"1" * 5000 + b"=a"])
def test_a_field_with_unreadable_parameters_is_refused(parameters):
    assert multipart.check(FORM % (parameters, b"\r\n")) is None


@pytest.mark.parametrize("parameter", [b"*=a; boundary*0=b", b"*=idna''%ff", b"*=utf-7''+2AA-", b"*=%00''b"])
def test_an_unreadable_boundary_is_refused(parameter):
    assert multipart.check(b"multipart/form-data; boundary%b\n--c--" % parameter) is None


def test_a_field_that_has_only_headers_can_be_set():
    assert multipart.check(FORM % (b"name=model", b""))["model"] == (0, "")


@pytest.mark.parametrize("zone", ["a" * 70, "\0", "a..b", "\ufffd"])
def test_a_descriptor_with_a_zone_that_names_no_interface_is_refused(zone):
    assert not descriptors.check(
        Descriptor(address=1, generation=1, key=1, port=1, host=f"::1%{zone}").encode()
    )


@pytest.mark.parametrize(
    "values",
    [
        pack("<i4", [1, 2], bytes(8), []),
        pack("<f4", [1, 2, 1], bytes(8), []),
        pack("<f4", [2**40, 0], b"", []),
    ],
)
def test_logprobs_that_are_no_table_of_numbers_fail_their_job(values):
    scores = [zmq.SCORES[0], values]
    assert zmq.check(zmq.seed(zmq.VLLM, [0, [["b", [5], scores, scores], ["a", [6]]]])) == [6]


def test_an_extent_is_no_boolean():
    with pytest.raises(ValueError, match="no valid shape"):
        unpack(["|u1", [True], 1], [b"", b"\0"])


def test_a_negative_count_of_cached_tokens_is_none():
    assert zmq.check(zmq.seed(zmq.TOKENSPEED, ["Batch", ["a"], [[5]], [""], [2], [1], [-1]])) == [5]
