"""What the relay lane reads from the replies of OpenAI's dialects."""

from typing import Any

import msgspec
from msgspec import Struct

from herder.api.base import Dialect, ExchangeT, StreamWatch
from herder.api.json_body import decode_reply, token_count
from herder.api.openai_errors import error_body
from herder.api.watch import DoneWatch
from herder.core.errors import HerderError
from herder.core.events import Usage
from herder.core.request import Request


class _Choice(Struct):
    index: int | None = None
    finish_reason: Any = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: Any = None
    error: Any = None
    object: Any = None


class _Reply(Struct):
    usage: Any = None


_CHUNK = msgspec.json.Decoder(_Chunk)
_REPLY = msgspec.json.Decoder(_Reply)

_LF = ord("\n")
# Whole events never end in this.
_NO_TAIL = b"\0"


def _count(fields: object, key: str) -> int:
    return token_count(fields[key]) if isinstance(fields, dict) and key in fields else 0


def usage_of(fields: object) -> Usage:
    if not isinstance(fields, dict):
        return Usage()
    usage = Usage(token_count(fields.get("prompt_tokens")), token_count(fields.get("completion_tokens")))
    if details := fields.get("prompt_tokens_details"):
        usage.cached_tokens = _count(details, "cached_tokens")
    if details := fields.get("completion_tokens_details"):
        usage.reasoning_tokens = _count(details, "reasoning_tokens")
    if "reasoning_tokens" in fields and not usage.reasoning_tokens:
        usage.reasoning_tokens = token_count(fields["reasoning_tokens"])
    return usage


def audio_usage_of(fields: object) -> Usage:
    """OpenAI's audio APIs count input and output tokens, where engines keep the chat API's names."""
    usage = usage_of(fields)
    usage.prompt_tokens = usage.prompt_tokens or _count(fields, "input_tokens")
    usage.completion_tokens = usage.completion_tokens or _count(fields, "output_tokens")
    return usage


class ChunkWatch(DoneWatch):
    """Parses an ordinary chunk once, to learn how this worker ends one, and then only counts such endings.

    The ending runs from the key `"finish_reason"` through its null to the blank line. Model text cannot
    imitate it, since JSON escapes quotes and line breaks.
    """

    def __init__(self, choices: int) -> None:
        super().__init__(choices)
        self._tail = _NO_TAIL
        self._chunks = 0
        self._reported: Usage | None = None

    def scan(self, events: bytes) -> bytes:
        if events.endswith(self._tail):
            if events.find(_LF) == len(events) - 2:
                self._chunks += 1
                return events
            # Each tail holds two line feeds, so this says that no line ends in any other way.
            ordinary = events.count(self._tail)
            if events.count(_LF) == 2 * ordinary:
                self._chunks += ordinary
                return events
        return super().scan(events)

    def usage(self) -> Usage:
        return self._reported or Usage(completion_tokens=self._chunks)

    def _read(self, event: bytes, data: bytes) -> None:
        self._tail = _NO_TAIL
        chunk = decode_reply(data, _CHUNK)
        if chunk is None:
            return
        if chunk.error or chunk.object == "error":
            self._fail()
        if chunk.usage:
            self._reported = usage_of(chunk.usage)
        if not chunk.choices:
            return
        self._chunks += 1
        for choice in chunk.choices:
            if choice.finish_reason:
                self._end_choice(choice.index or 0, choice.finish_reason)
        # With several choices in a chunk, its ending would speak only for the last.
        if self._choices == 1 and not (self._ended or self.failed or chunk.usage):
            _, key, rest = event.rpartition(b'"finish_reason"')
            if key and rest.count(_LF) == event.count(_LF) == 2:
                self._tail = key + rest


class OpenAIDialect(Dialect[ExchangeT]):
    def error_body(self, error: HerderError) -> bytes:
        return error_body(error)

    def watch(self, request: Request) -> StreamWatch:
        return ChunkWatch(request.choices)

    def read_usage(self, body: bytes, n: int = 1) -> Usage:
        reply = decode_reply(body, _REPLY)
        return usage_of(reply and reply.usage)
