"""A worker's event stream, through each reader and each relay's watch. One byte chooses which."""

import json
import re
from functools import partial

from fuzz.cutting import same_however_cut
from herder.api.generate.relay import GenerateWatch
from herder.api.messages.relay import MessagesWatch
from herder.api.openai_relay import ChunkWatch
from herder.api.sse import DONE, HEARTBEAT, EventSplitter, data_event, split_events
from herder.api.transcriptions import TranscriptWatch
from herder.api.upstream.base import ErrorEvent
from herder.api.upstream.chat_stream import ChunkReader
from herder.api.upstream.messages_stream import MessagesReader
from herder.core.errors import WorkerError
from herder.core.request import Decoding, Request
from tests.formats.parsing.examples import Checked


class _Choice(Checked):
    def __init__(self):
        super().__init__()
        self.ids, self.scores, self.begun, self.end = [], [], False, None

    def begin(self, choice, prompt):
        assert not self.begun
        self.begun = True

    def open(self, choice, part):
        assert self.begun
        assert not self.end
        (part.name + part.call_id).encode()
        super().open(choice, part)

    def token_ids(self, choice, ids):
        self.ids += ids

    def logprobs(self, choice, entries):
        self.scores += map(repr, entries)

    def finish(self, choice, finish):
        assert self.start is None
        assert not self.end
        self.end = finish


class _Choices(list):
    def __getattr__(self, event):
        return lambda choice, *values: getattr(self[choice], event)(choice, *values)


def _read(kind, request, pieces):
    choices = _Choices(_Choice() for _ in range(request.choices))
    reader, splitter = kind(request, choices), EventSplitter()
    try:
        for piece in pieces:
            if events := splitter.feed(piece):
                reader.feed(events)
        reader.end()
    except (WorkerError, ErrorEvent) as error:
        return type(error)
    return reader.usage(), [(each.parts, each.deltas, each.ids, each.scores, each.end) for each in choices]


def _relay(make_watch, pieces):
    """A watch counts events by their look and does not parse most, so its verdict may vary with the cuts."""
    watch, splitter, seen = make_watch(), EventSplitter(), b""
    for piece in pieces:
        if events := splitter.feed(piece):
            seen += events
            watch.scan(events)
    watch.scan(watch.missing_end())
    watch.usage()
    assert seen + splitter.rest() == b"".join(pieces)
    return [(name, data) for _, name, data in split_events(seen) if name or data]


READERS = {
    "chat": partial(_read, ChunkReader, Request(model="m")),
    "two choices": partial(_read, ChunkReader, Request(model="m", n=2)),
    "token ids": partial(_read, ChunkReader, Request(model="m", decoding=Decoding(token_ids=True))),
    "messages": partial(_read, MessagesReader, Request(model="m")),
    "relayed chat": partial(_relay, partial(ChunkWatch, 1)),
    "relayed messages": partial(_relay, MessagesWatch),
    "relayed generate": partial(_relay, partial(GenerateWatch, 1, 1)),
    "relayed transcript": partial(_relay, TranscriptWatch),
}


def seed(reader, stream):
    return bytes([list(READERS).index(reader)]) + stream


def chunk(delta, reason=None, **fields):
    return data_event({"choices": [{"index": 0, "delta": delta, **fields, "finish_reason": reason}]})


def event(kind, **fields):
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), json.dumps({"type": kind, **fields}).encode())


def _call(arguments, **named):
    return chunk({"tool_calls": [{"index": 0, **named, "function": {"arguments": arguments, **named}}]})


_SCORES = {"content": [{"token": "a", "logprob": -0.5, "bytes": [97], "top_logprobs": [{"token": "b"}]}]}
_END = chunk({}, "stop", stop_reason=2) + data_event({"usage": {"prompt_tokens": 3}}) + DONE
_TEXT = b"".join(chunk({key: text}) for key in ("reasoning", "content") for text in ("a", "é\n"))
_CHAT = [
    _TEXT + HEARTBEAT + _END,
    chunk({"content": "a"}, logprobs=_SCORES) + _call('{"a":', id="1", name="f") + _call("1}") + _END,
]
_IDS = chunk({}, prompt_token_ids=[1]) + b"".join(chunk({"content": "a"}, token_ids=[id]) for id in (5, 6))
_MESSAGES = b"".join(
    [
        event("message_start", message={"usage": {"input_tokens": 3}}),
        event("content_block_delta", delta={"thinking": "hm"}),
        event("content_block_delta", delta={"text": "é"}),
        event("content_block_start", content_block={"type": "tool_use", "id": "1", "name": "f", "input": {}}),
        event("content_block_delta", delta={"partial_json": '{"a":1}'}),
        event("message_delta", delta={"stop_reason": "tool_use"}, usage={"output_tokens": 4}),
        event("message_stop"),
    ]
)
_STREAMS = [
    *((reader, stream) for reader in ("chat", "two choices", "relayed chat") for stream in _CHAT),
    ("token ids", _IDS + _END),
    ("messages", _MESSAGES),
    ("relayed messages", _MESSAGES),
    ("relayed generate", data_event({"index": 0, "meta_info": {"finish_reason": {"type": "stop"}}}) + DONE),
    ("relayed transcript", event("transcript.text.delta") + _TEXT + event("transcript.text.done")),
]
SEEDS = [seed(reader, stream.replace(b"\n", end)) for reader, stream in _STREAMS for end in (b"\n", b"\r\n")]
WORDS = {word for each in SEEDS for word in re.findall(rb'"[\w.]+":?', each)}
WORDS |= {b"data: ", b"data:", b"event: error\n", b"\n\n", b"\r\n", b'"error":1,', b'"length"', DONE}
WORDS |= {b"\\ud83e", b"-Infinity", b"1e999", b"null", b"[]", b"{}", b"\xef\xbb\xbf"}


def check(data):
    return same_however_cut(list(READERS.values())[sum(data[:1]) % len(READERS)], data[1:])
