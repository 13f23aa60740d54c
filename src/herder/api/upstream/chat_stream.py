"""A stream of Chat Completions or Completions chunks, as events."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from herder.api.json_body import decode_reply
from herder.api.openai_relay import usage_of
from herder.api.upstream.base import ErrorEvent, StreamReader
from herder.api.upstream.parts import OpenPart, Parts, new_call
from herder.core.errors import WorkerError
from herder.core.events import (
    REASONING,
    TEXT,
    Events,
    Finish,
    FinishReason,
    PartStart,
    PromptEcho,
    TokenLogprob,
    Usage,
)
from herder.core.request import Request

_REASONS: Mapping[str, FinishReason] = {
    **dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("tool_calls", "function_call"), "tool_calls"),
    **dict.fromkeys(("length", "max_tokens", "model_length", "repetition"), "length"),
    "content_filter": "content_filter",
}
"""Any other reason, such as `abort`, is a failure."""


class _Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _Call(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Content(Struct):
    type: str = "text"
    text: str | None = None
    thinking: "str | list[_Content] | None" = None


class _Delta(Struct):
    content: str | list[_Content] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None


class _Token(Struct):
    token: str = ""
    logprob: float | None = None
    bytes: list[int] | None = None
    top_logprobs: "list[_Token] | None" = None


class _Logprobs(Struct):
    content: list[_Token] | None = None


class _Choice(Struct):
    index: int | None = None
    delta: _Delta | None = None
    text: str | None = None
    logprobs: _Logprobs | None = None
    finish_reason: str | None = None
    matched_stop: Any = None
    stop_reason: Any = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: Any = None
    error: Any = None
    object: Any = None


_CHUNK = msgspec.json.Decoder(_Chunk)
_STRING = msgspec.json.Decoder(str)
_NO_DELTA = _Delta()
_TEXT_VALUE = re.compile(rb'"(?:content|reasoning|reasoning_content)": ?("[^"\\]*(?:\\.[^"\\]*)*")')
_MAX_FRAMES = 16
"""An upstream that pads each chunk differently is not worth learning from again and again."""


class _Progress:
    __slots__ = ("begun", "calls", "chunks", "early", "ending", "parts")

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.begun = False
        self.chunks = 0
        self.calls: dict[int | None, OpenPart] = {}
        self.early: dict[int | None, list[_Call]] = {}
        """The deltas of calls whose names have not come yet."""
        self.ending: _Choice | None = None
        """The latest that had a finish reason."""


class ChunkReader(StreamReader):
    """Learns the bytes around an ordinary chunk's text, and then decodes only the text of such chunks."""

    def __init__(self, request: Request, events: Events) -> None:
        self._request = request
        self._events = events
        self._choices = {index: _Progress(Parts(index, events)) for index in range(request.choices)}
        self._reported: Usage | None = None
        self._frame: tuple[bytes, bytes, slice] | None = None
        self._frames_learned = 0

    def feed(self, events: bytes) -> None:
        if self._frame:
            before, after, between = self._frame
            if events.startswith(before) and events.endswith(after):
                try:
                    text = _STRING.decode(events[between])
                except (msgspec.DecodeError, UnicodeDecodeError):
                    text = ""
                if text:
                    self._choices[0].chunks += 1
                    self._events.delta(0, text)
                    return
        super().feed(events)

    @property
    def finished(self) -> bool:
        return all(progress.parts.finish for progress in self._choices.values())

    def end(self) -> None:
        for progress in self._choices.values():
            progress.parts.end()

    def usage(self) -> Usage:
        return self._reported or Usage(completion_tokens=sum(each.chunks for each in self._choices.values()))

    def _read(self, data: bytes) -> None:
        self._frame = None
        chunk = decode_reply(data, _CHUNK)
        if chunk is None:
            if data.lstrip().startswith(b"[DONE]"):
                self.end()
            elif not data.isspace():
                raise WorkerError("The worker sent a malformed chunk")
            return
        if chunk.error or chunk.object == "error":
            raise ErrorEvent(data)
        if chunk.usage:
            self._reported = usage_of(chunk.usage)
        for choice in chunk.choices or ():
            progress = self._choices.get(choice.index or 0)
            if progress is None:
                raise WorkerError("The worker sent a choice that was not asked for")
            self._read_choice(choice, progress)
        if self._frames_learned < _MAX_FRAMES and len(self._choices) == 1:
            self._learn_frame(chunk, data)

    def _learn_frame(self, chunk: _Chunk, data: bytes) -> None:
        """From a chunk that did nothing but add to the open text or thought."""
        if chunk.usage or not chunk.choices or len(chunk.choices) > 1 or not self._choices[0].parts.in_text:
            return
        choice = chunk.choices[0]
        delta = choice.delta or _NO_DELTA
        text = delta.content or delta.reasoning_content or delta.reasoning
        does_more = (
            choice.finish_reason or choice.logprobs or choice.text or delta.refusal or delta.tool_calls
        )
        if not text or isinstance(text, list) or does_more or self._request.decoding.token_ids:
            return
        self._frames_learned += 1
        values = [found for found in _TEXT_VALUE.finditer(data) if found[1] != b'""']
        if len(values) == 1 and decode_reply(values[0][1], _STRING) == text:
            start, end = values[0].span(1)
            before, after = b"data: " + data[:start], data[end:] + b"\n\n"
            self._frame = before, after, slice(len(before), -len(after))

    def _read_choice(self, choice: _Choice, progress: _Progress) -> None:
        delta, reason = choice.delta or _NO_DELTA, choice.finish_reason
        thought = delta.reasoning_content or delta.reasoning
        text = delta.content or delta.refusal or choice.text
        if progress.parts.finish:
            if not _adds_to(progress, choice):
                return
            progress.parts.resume()
        if reason and (reason := reason.lower()) not in _REASONS:
            raise WorkerError(f"The worker broke off its answer, with the reason {reason[:64]!r}")
        if self._request.decoding.token_ids:
            self._read_ids(choice, progress)
        elif thought or text or delta.tool_calls or (choice.logprobs and choice.logprobs.content):
            progress.chunks += 1
        elif not reason:
            return
        if not self.begun:
            self._begin()
        if choice.logprobs and choice.logprobs.content:
            self._events.logprobs(choice.index or 0, [_logprob(each) for each in choice.logprobs.content])
        if thought:
            progress.parts.text(REASONING, thought)
        if text:
            _read_content(text, TEXT, progress.parts)
        for call in delta.tool_calls or ():
            _read_call(call, progress)
        if reason:
            if progress.early and _REASONS[reason] != "length":
                raise WorkerError("The worker sent a tool call without a name")
            progress.ending = choice
            progress.parts.finish = Finish(_REASONS[reason], self._matched(choice), progress.chunks)
            if self._request.prompts:  # No call can follow, and a batch's other choices may take long.
                progress.parts.end()

    def _read_ids(self, choice: _Choice, progress: _Progress) -> None:
        """A choice's first chunk holds its prompt's."""
        index, self.begun = choice.index or 0, True
        if not progress.begun:
            if choice.prompt_token_ids is None:
                raise WorkerError("The worker did not return token ids")
            progress.begun = True
            cached = min(self.usage().cached_tokens, len(choice.prompt_token_ids))
            self._events.begin(index, PromptEcho(choice.prompt_token_ids, cached, self._prompt_text(index)))
        if choice.token_ids:
            progress.chunks += len(choice.token_ids)
            self._events.token_ids(index, choice.token_ids)

    def _begin(self) -> None:
        self.begun = True
        for index in self._choices:
            self._events.begin(index, PromptEcho(text=self._prompt_text(index)))

    def _prompt_text(self, index: int) -> str | None:
        prompts = self._request.prompts
        prompt = prompts[index // self._request.n] if prompts else None
        return prompt if isinstance(prompt, str) else None

    def _matched(self, choice: _Choice) -> str | int | None:
        """Engines also name the model's own end token, which is not the caller's."""
        matched: str | int | None = choice.stop_reason if choice.matched_stop is None else choice.matched_stop
        asked = (*self._request.decoding.stop, *self._request.sampling.stop_token_ids)
        return matched if matched in asked else None


def _adds_to(progress: _Progress, choice: _Choice) -> bool:
    """What follows a finish reason may be padding, or a repeat that carries the usage."""
    delta = choice.delta or _NO_DELTA
    text = delta.reasoning_content or delta.reasoning or delta.content or delta.refusal or choice.text
    is_padding = isinstance(text, str) and text.isspace() and not choice.finish_reason
    known = {call.start.call_id for call in progress.calls.values()}
    calls = [call.function for call in delta.tool_calls or () if call.function and call.id not in known]
    has_output = (text and not is_padding) or choice.token_ids or any(f.name or f.arguments for f in calls)
    return bool(has_output) and choice != progress.ending


def _read_content(content: str | list[_Content], start: PartStart, parts: Parts) -> None:
    if isinstance(content, str):
        parts.text(start, content)
        return
    for part in content:
        if part.type not in ("text", "thinking"):
            raise WorkerError(f"The worker sent content of the type {part.type[:64]!r}")
        if inner := part.thinking or part.text:
            _read_content(inner, REASONING if part.type == "thinking" else start, parts)


def _read_call(delta: _Call, progress: _Progress) -> None:
    key, name = delta.index, delta.function and delta.function.name
    call, deltas = progress.calls.get(key), [delta]
    # Some upstreams give every call the same index, or none.
    if call is None or (name and (delta.id != call.start.call_id if delta.id else key is None)):
        if not name:
            progress.early.setdefault(key, []).append(delta)
            return
        deltas = [*progress.early.pop(key, ()), delta]
        call_id = next((each.id for each in deltas if each.id), None)
        call = progress.calls[key] = new_call(call_id, name, naming=True)
        progress.parts.add(call)
    elif name and name != call.start.name:
        call.extend_name(name)
    for each in deltas:
        if each.function and (arguments := each.function.arguments):
            text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
            progress.parts.arguments(call, text)


def _logprob(token: _Token) -> TokenLogprob:
    """The API gives no ids."""
    piece = bytes(byte & 255 for byte in token.bytes) if token.bytes else token.token.encode(errors="replace")
    return TokenLogprob(0, piece, token.logprob, tuple(map(_logprob, token.top_logprobs or ())))
