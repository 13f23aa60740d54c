"""Reads a streamed chat or text completion into a sample."""

from typing import Any

import msgspec
from msgspec import Struct

from herder.sim.load.stats import Sample

MAX_EVENT_BYTES = 16 << 20
LONGEST_MESSAGE = 200
FAILED_FINISHES = ("abort", "error")


class BrokenStream(Exception):
    pass


class _Delta(Struct):
    content: Any = None
    reasoning_content: Any = None
    reasoning: Any = None
    tool_calls: Any = None


class _Choice(Struct):
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None

    def has_output(self) -> bool:
        if (delta := self.delta) is None:
            return bool(self.text)
        return bool(delta.content or delta.reasoning_content or delta.reasoning or delta.tool_calls)


class _PromptDetails(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class StreamReader:
    """Where the server reports no usage, each chunk with output counts as a token."""

    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        self._partial_line = b""
        self._data = b""
        self._chunks = 0
        self._finished = False

    def feed(self, received: bytes, now: float) -> None:
        *lines, self._partial_line = (self._partial_line + received).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                self._data += line[5:] + b"\n"
            elif self._data and line in (b"", b"\r"):
                data, self._data = self._data.strip(), b""
                if data and data != b"[DONE]":
                    self._read(data, now)
        if len(self._partial_line) + len(self._data) > MAX_EVENT_BYTES:
            raise BrokenStream(f"an event is over {MAX_EVENT_BYTES} bytes long")

    def end(self) -> None:
        if not self._finished:
            raise BrokenStream("the stream ended without a finish reason")

    def _read(self, data: bytes, now: float) -> None:
        try:
            chunk = _decode_chunk(data)
        except (ValueError, RecursionError):
            raise BrokenStream("an event is not a completion chunk") from None
        if chunk.error:
            raise BrokenStream(f"error in the stream: {error_message(data)}")
        sample = self._sample
        for choice in chunk.choices or ():
            if choice.has_output():
                self._chunks += 1
                sample.output_tokens = max(sample.output_tokens, self._chunks)
                if sample.first_token is None:
                    sample.first_token = now
            if choice.finish_reason in FAILED_FINISHES:
                raise BrokenStream(f"the finish reason is {choice.finish_reason}")
            self._finished |= bool(choice.finish_reason)
        if usage := chunk.usage:
            sample.prompt_tokens = usage.prompt_tokens or sample.prompt_tokens
            sample.output_tokens = usage.completion_tokens or sample.output_tokens
            if usage.prompt_tokens_details is not None:
                sample.cached_tokens = usage.prompt_tokens_details.cached_tokens


def error_message(body: bytes) -> str:
    try:
        found = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        found = body.decode(errors="replace")
    for key in ("error", "detail", "message"):
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    return " ".join(str(found).split())[:LONGEST_MESSAGE]
