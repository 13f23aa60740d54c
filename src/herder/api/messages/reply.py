"""A message, streamed or whole."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.json import encode

from herder.api.messages.errors import error_body, error_event
from herder.api.messages.served_blocks import ServedBlocks
from herder.api.messages.signatures import signature
from herder.api.sse import HOLE
from herder.core.arguments import arguments_of
from herder.core.call import Call
from herder.core.errors import HerderError
from herder.core.events import TEXT, Finish, Output, PartKind, PartStart, PromptEcho, TokenLogprob, Usage
from herder.core.request import Request

Json = dict[str, object]

PING = b'event: ping\ndata: {"type":"ping"}\n\n'

_DELTAS = {
    PartKind.TEXT: ("text_delta", "text"),
    PartKind.REASONING: ("thinking_delta", "thinking"),
    PartKind.TOOL_CALL: ("input_json_delta", "partial_json"),
}


class MessagesExchange(Struct):
    request: Request
    hide_thoughts: bool = False

    def sink(self, call: Call, output: Output) -> "MessageSink":
        return MessageSink(call, output, self)


class MessageSink:
    """A reply that is not streamed keeps its blocks in place of writing their events.

    `begin` and `finish` may come several times, once for each turn of a tool loop.
    """

    def __init__(self, call: Call, output: Output, exchange: MessagesExchange) -> None:
        self._output = output
        self._streaming = exchange.request.stream
        self._hide_thoughts = exchange.hide_thoughts
        self._head = {"id": call.id, "type": "message", "role": "assistant", "model": exchange.request.model}
        self._blocks: list[Json] = []
        self._begun = self._called = self._cut_off = False
        self._part = TEXT
        self._frame: list[bytes] = []
        """The bytes before and after each delta of the open block. Without them, deltas are kept."""
        self._kept: list[str] = []
        self._finish = Finish("length")
        served = exchange.request.served
        self.tool_events = ServedBlocks(self.add_block, served.hosted) if served else None

    def begin(self, choice: int, prompt: PromptEcho) -> None:
        if not self._begun:
            self._begun = True
            usage = _usage_fields(Usage(len(prompt.ids), cached_tokens=prompt.cached_tokens))
            stop = {"stop_reason": None, "stop_sequence": None}
            self._emit("message_start", message={**self._head, "content": [], **stop, "usage": usage})

    def open(self, choice: int, part: PartStart) -> None:
        self._part, self._frame, self._kept = part, [], []
        index = self._start_block(_empty_block(part))
        if self._streaming and not (self._hide_thoughts and part.kind is PartKind.REASONING):
            kind, key = _DELTAS[part.kind]
            delta = {"type": kind, key: msgspec.Raw(HOLE)}
            self._frame = _event("content_block_delta", index=index, delta=delta).split(HOLE)

    def delta(self, choice: int, text: str) -> None:
        if self._frame:
            self._output.write(encode(text).join(self._frame))
        else:
            self._kept.append(text)

    def close(self, choice: int, complete: bool = True) -> None:
        index, block, text = len(self._blocks) - 1, self._blocks[-1], "".join(self._kept)
        if self._part.kind is PartKind.TEXT:
            block["text"] = text
        elif self._part.kind is PartKind.REASONING:
            block["thinking"] = "" if self._hide_thoughts else text
            block["signature"] = signed = signature(text if self._hide_thoughts else "")
            self._emit(
                "content_block_delta", index=index, delta={"type": "signature_delta", "signature": signed}
            )
        else:
            arguments = arguments_of(text) if text else {}
            block["input"] = arguments or {}
            self._called = True
            self._cut_off |= not complete or arguments is None
        self._emit("content_block_stop", index=index)

    def add_block(self, block: Json) -> None:
        """A block that comes whole, between parts."""
        streamed = self._streaming and "input" in block
        index = self._start_block(block | {"input": {}} if streamed else block)
        if streamed:
            delta = {"type": "input_json_delta", "partial_json": encode(block["input"]).decode()}
            self._emit("content_block_delta", index=index, delta=delta)
        self._emit("content_block_stop", index=index)

    def token_ids(self, choice: int, ids: Sequence[int]) -> None:
        """The API has no place for them."""

    def logprobs(self, choice: int, entries: Sequence[TokenLogprob]) -> None:
        """The API has no place for them."""

    def finish(self, choice: int, finish: Finish) -> None:
        self._finish = finish

    def heartbeat(self) -> None:
        if self._streaming:
            self._output.write(PING)

    def end(self, usage: Usage) -> None:
        reason = self._stop_reason()
        sequence = self._finish.matched if reason == "stop_sequence" else None
        stop, counts = {"stop_reason": reason, "stop_sequence": sequence}, _usage_fields(usage)
        if self._streaming:
            self._output.write(_event("message_delta", delta=stop, usage=counts) + _event("message_stop"))
        else:
            self._output.send(encode({**self._head, "content": self._blocks, **stop, "usage": counts}))

    def fail(self, error: HerderError) -> None:
        if self._streaming:
            self._output.write(error_event(error))
        else:
            self._output.send(error_body(error), error.status)

    def _stop_reason(self) -> str:
        if self._finish.reason == "content_filter":
            return "refusal"
        if self._finish.reason == "length" or self._cut_off:
            return "max_tokens"
        if self._called:
            return "tool_use"
        if self.tool_events and self.tool_events.paused:
            return "pause_turn"
        return "stop_sequence" if isinstance(self._finish.matched, str) else "end_turn"

    def _start_block(self, block: Json) -> int:
        index = len(self._blocks)
        self._blocks.append(block)
        self._emit("content_block_start", index=index, content_block=block)
        return index

    def _emit(self, name: str, **fields: object) -> None:
        if self._streaming:
            self._output.write(_event(name, **fields))


def _event(name: str, **fields: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode({"type": name, **fields}))


def _empty_block(part: PartStart) -> Json:
    if part.kind is PartKind.TEXT:
        return {"type": "text", "text": ""}
    if part.kind is PartKind.REASONING:
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": {}}


def _usage_fields(usage: Usage) -> Json:
    cached = min(usage.cached_tokens, usage.prompt_tokens)
    return {
        "input_tokens": usage.prompt_tokens - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
