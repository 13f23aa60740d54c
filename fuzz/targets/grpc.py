"""A server's HTTP/2 frames, to a channel with two calls: one sent, and one that waits for window."""

import asyncio

from jh2._hazmat import Encoder

from fuzz.cutting import same_however_cut
from fuzz.fake_peer import FakeEndpoint, run, settle
from herder.net import http2
from herder.net.endpoint import NetworkError
from herder.net.grpc import MESSAGE_HEAD, GrpcChannel, GrpcError
from herder.net.http2 import DATA, END_HEADERS, END_STREAM, HEADERS, SETTING, SETTINGS, WORD, frame

REQUESTS = (b"short", bytes(http2.DEFAULT_WINDOW))


def _block(*fields, huffman=False):
    return Encoder().encode([(name, value, False) for name, value in fields], huffman=huffman)


_HEAD = _block((b":status", b"200"), (b"content-type", b"application/grpc"))
_OK = _block((b"grpc-status", b"0"))
_REFUSAL = _block((b":status", b"200"), (b"grpc-status", b"8"), (b"grpc-message", b"no%20room"), huffman=True)
_MESSAGE = MESSAGE_HEAD.pack(0, 5) + b"token"
_CONTROL = [
    frame(SETTINGS, 0, 0, b"".join(SETTING.pack(setting, 100) for setting in http2.Setting)),
    frame(http2.PING, 0, 0, bytes(8)),
    *(frame(http2.WINDOW_UPDATE, 0, stream, WORD.pack(2**20)) for stream in (0, 3)),
    frame(http2.RST_STREAM, 0, 3, WORD.pack(http2.CANCEL)),
    frame(http2.GOAWAY, 0, 0, WORD.pack(1) + WORD.pack(0)),
]
_PLAIN = [
    frame(HEADERS, END_HEADERS, 1, _HEAD),
    frame(DATA, 0, 1, _MESSAGE),
    frame(HEADERS, END_HEADERS | END_STREAM, 1, _OK),
]
_SPREAD = [
    frame(HEADERS, http2.PADDED | http2.PRIORITY, 3, b"\1" + bytes(5) + _HEAD[:4] + b"\0"),
    frame(http2.CONTINUATION, END_HEADERS, 3, _HEAD[4:]),
    frame(DATA, 0, 3, _MESSAGE + _MESSAGE[:3]),
    frame(DATA, http2.PADDED, 3, b"\2" + _MESSAGE[3:] + bytes(2)),
    frame(HEADERS, END_HEADERS | END_STREAM, 3, _OK),
]
SEEDS = [
    b"".join(frames)
    for frames in (
        _PLAIN,
        _SPREAD,
        _CONTROL + _PLAIN,
        [frame(HEADERS, END_HEADERS | END_STREAM, 1, _REFUSAL)],
    )
]
WORDS = {each for each in (*_CONTROL, *_PLAIN, *_SPREAD, _MESSAGE) if len(each) <= 64}


async def _call(channel, request):
    messages = []
    try:
        await channel.stream("/s/m", request, lambda message: not messages.append(message), {})
    except (GrpcError, NetworkError) as error:
        return messages, type(error), str(error)
    return messages


async def _exchange(pieces):
    endpoint = FakeEndpoint(greeting=frame(SETTINGS, 0, 0))
    channel = GrpcChannel(endpoint)
    calls = [asyncio.create_task(_call(channel, request)) for request in REQUESTS]
    await settle(5)
    [connection] = endpoint.connections
    connection.deliver(pieces)
    await settle(1)
    # What the frames did to the encoder and the windows must leave a further call possible.
    channel.notify("/s/abort", b"id", {"key": "value"})
    connection.close()
    await settle()
    assert all(call.done() for call in calls), "a call hangs"
    return [call.result() for call in calls]


def check(data):
    return same_however_cut(lambda pieces: run(_exchange(pieces)), data)
