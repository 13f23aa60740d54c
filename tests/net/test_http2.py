"""The framing on its own, for what a real server cannot be made to send."""

import itertools

from hypothesis import given
from hypothesis import strategies as st
from jh2._hazmat import Encoder

from herder.net import http2
from herder.net.http2 import Http2Connection, StreamReset, frame


class Peer:
    """The connection's transport, and the receiver of its one stream."""

    def __init__(self):
        self.events = []
        self.closed = False
        self.connection = Http2Connection()
        self.connection.connection_made(self)
        self.connection.open(b"", b"body", self, http2.DEFAULT_WINDOW)

    def write(self, data):
        pass

    writelines = write

    def is_closing(self):
        return self.closed

    def abort(self):
        self.closed = True

    close = abort

    def headers(self, fields):
        self.events.append(fields)

    def data(self, data):
        self.events.append(data)

    def ended(self, error):
        self.events.append(error)


def padded_reply():
    encoder = Encoder()
    head = encoder.encode([(b":status", b"200", False), (b"a", b"b", False)])
    unwanted = encoder.encode([(b"kept", b"in the table", False)])
    trailers = encoder.encode([(b"kept", b"in the table", False)])
    return b"".join(
        [
            frame(http2.SETTINGS, 0, 0),
            frame(http2.HEADERS, http2.PADDED | http2.PRIORITY, 1, b"\2" + bytes(5) + head[:2] + b"\0\0"),
            frame(http2.CONTINUATION, http2.END_HEADERS, 1, head[2:]),
            frame(0xEE, 0, 1, b"an unknown kind of frame"),
            frame(http2.DATA, http2.PADDED, 1, b"\3data\0\0\0"),
            frame(http2.HEADERS, http2.END_HEADERS, 99, unwanted),
            frame(http2.HEADERS, http2.END_HEADERS | http2.END_STREAM, 1, trailers),
        ]
    )


@given(st.lists(st.integers(0, len(padded_reply()))))
async def test_any_split_gives_the_same_events(cuts):
    data, peer = padded_reply(), Peer()
    bounds = [0, *sorted(cuts), len(data)]

    for start, end in itertools.pairwise(bounds):
        peer.connection.data_received(data[start:end])

    assert peer.events == [{b":status": b"200", b"a": b"b"}, b"data", {b"kept": b"in the table"}, None]


FRAMES = st.builds(frame, st.integers(0, 10), st.integers(0, 255), st.integers(0, 3), st.binary(max_size=12))


@given(st.lists(FRAMES | st.binary(max_size=12), max_size=8))
async def test_whatever_comes_the_stream_ends_exactly_once(pieces):
    peer = Peer()

    for piece in pieces:
        if not peer.closed:
            peer.connection.data_received(piece)
    peer.connection.connection_lost(None)

    endings = [event for event in peer.events if not isinstance(event, dict | bytes)]
    assert endings == peer.events[-1:] != []


async def test_a_stream_that_goaway_leaves_out_is_reset():
    peer = Peer()

    peer.connection.data_received(frame(http2.GOAWAY, 0, 0, bytes(8)))

    assert ([type(event) for event in peer.events], peer.closed) == ([StreamReset], True)
