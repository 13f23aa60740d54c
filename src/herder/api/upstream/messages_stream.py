"""A stream of Messages events, as the gateway's own."""

from collections.abc import Mapping

import msgspec

from herder.api.json_body import decode_reply
from herder.api.messages.relay import EVENT, Block, Counts, Delta
from herder.api.upstream.base import ErrorEvent, StreamReader
from herder.api.upstream.parts import OpenPart, Parts, new_call
from herder.core.errors import WorkerError
from herder.core.events import REASONING, TEXT, Events, Finish, FinishReason, PromptEcho, Usage
from herder.core.request import Request

_REASONS: Mapping[str, FinishReason] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "pause_turn": "length",
    "refusal": "content_filter",
}


class MessagesReader(StreamReader):
    def __init__(self, request: Request, events: Events) -> None:
        self._events = events
        self._parts = Parts(0, events)
        self._call: OpenPart | None = None
        self._counts = Counts()

    @property
    def finished(self) -> bool:
        return self._parts.finish is not None

    def end(self) -> None:
        self._parts.end()

    def usage(self) -> Usage:
        return self._counts.usage()

    def _read(self, data: bytes) -> None:
        event = decode_reply(data, EVENT)
        if event is None:
            if data.isspace():
                return
            raise WorkerError("The worker sent a malformed event")
        if event.type == "error":
            raise ErrorEvent(data)
        self._counts.note(event)
        if event.content_block:
            self._start_block(event.content_block)
        elif event.delta and event.delta.stop_reason:
            self._finish(event.delta.stop_reason, event.delta.stop_sequence)
        elif event.delta:
            self._read_delta(event.delta)
        elif event.type == "message_stop":
            self.end()

    def _start_block(self, block: Block) -> None:
        self._call = None
        if block.type == "tool_use":
            if not block.name:
                raise WorkerError("The worker sent a tool call without a name")
            self._before_output()
            self._call = new_call(block.id, block.name)
            self._parts.add(self._call)
            if block.input:
                self._parts.arguments(self._call, msgspec.json.encode(block.input).decode())
        else:
            self._read_delta(block)

    def _read_delta(self, delta: Delta) -> None:
        if text := delta.text or delta.thinking:
            self._before_output()
            self._parts.text(TEXT if delta.text else REASONING, text)
        elif delta.partial_json and self._call:
            self._before_output()
            self._parts.arguments(self._call, delta.partial_json)

    def _finish(self, reason: str, sequence: str | None) -> None:
        if reason not in _REASONS:
            raise WorkerError(f"The worker broke off its answer, with the reason {reason[:64]!r}")
        if self._parts.finish is None:
            self._before_output()
            self._parts.finish = Finish(_REASONS[reason], sequence, self.usage().completion_tokens)

    def _before_output(self) -> None:
        if self._parts.finish:
            self._parts.resume()
        if not self.begun:
            self.begun = True
            self._events.begin(0, PromptEcho())
