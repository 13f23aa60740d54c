"""What the gateway reads from an upstream's replies in Anthropic's dialect."""

from typing import Any

import msgspec
from msgspec import Struct

from herder.api.json_body import decode_reply, token_count
from herder.api.messages.errors import error_event
from herder.api.messages.reply import PING
from herder.api.sse import split_events
from herder.core.errors import HerderError
from herder.core.events import Usage

_DELTA_EVENT = b"event: content_block_delta\n"


class _Message(Struct):
    usage: dict[str, Any] | None = None


class Delta(Struct):
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    stop_reason: str | None = None
    stop_sequence: str | None = None


class Block(Delta):
    type: str = ""
    id: str = ""
    name: str = ""
    input: Any = None


class Event(_Message):
    type: str = ""
    message: _Message | None = None
    content_block: Block | None = None
    delta: Delta | None = None


EVENT = msgspec.json.Decoder(Event)
_MESSAGE = msgspec.json.Decoder(_Message)


class Counts:
    """A stream reports its usage twice, and leaves out of the second report what has not changed."""

    def __init__(self) -> None:
        self._reported: dict[str, Any] = {}
        self.deltas = 0
        self.stopped = False
        """Whether the stop reason came, and with it the final figures."""

    def note(self, event: Event) -> None:
        if event.type == "content_block_delta":
            self.deltas += 1
        elif event.delta and event.delta.stop_reason:
            self.stopped = True
        if usage := (event.message or event).usage:
            self._reported |= {key: value for key, value in usage.items() if value is not None}

    def usage(self) -> Usage:
        usage = _usage(self._reported)
        if not self.stopped:
            usage.completion_tokens = max(usage.completion_tokens, self.deltas)
        return usage


def _usage(fields: dict[str, Any]) -> Usage:
    fresh, written, cached, output = (
        token_count(fields.get(f"{kind}_tokens"))
        for kind in ("input", "cache_creation_input", "cache_read_input", "output")
    )
    details = fields.get("output_tokens_details")
    thinking = token_count(details.get("thinking_tokens")) if isinstance(details, dict) else 0
    return Usage(fresh + written + cached, output, cached, thinking)


def reply_usage(body: bytes) -> Usage:
    message = decode_reply(body, _MESSAGE)
    return _usage((message and message.usage) or {})


class MessagesWatch:
    def __init__(self) -> None:
        self.finished = False
        self.failed = False
        self._counts = Counts()

    def scan(self, events: bytes) -> bytes:
        # JSON escapes line breaks, so model text cannot imitate this line.
        deltas = events.count(_DELTA_EVENT)
        if events.count(b"\n") == 3 * deltas:
            self._counts.deltas += deltas
            return events
        return b"".join(event for event, name, data in split_events(events) if self._passes(name, data))

    def usage(self) -> Usage:
        return self._counts.usage()

    def missing_end(self) -> bytes:
        return b""

    def heartbeat(self) -> bytes:
        return PING

    def error_event(self, error: HerderError) -> bytes:
        return error_event(error)

    def _passes(self, name: bytes, data: bytes) -> bool:
        event = decode_reply(data, EVENT) or Event()
        self._counts.note(event)
        if name == b"error" or event.type == "error":
            self.finished = self.failed = True
        elif event.type == "message_stop":
            self.finished |= self._counts.stopped
            return self._counts.stopped
        return True
