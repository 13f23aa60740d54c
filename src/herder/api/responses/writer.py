"""Builds a response from a model's events, and streams it if asked to."""

import time
from collections.abc import Callable, Mapping, Sequence

from msgspec.json import encode

from herder.api.responses.body import Order
from herder.api.responses.events import EventStream, delta_template
from herder.api.responses.output_items import (
    CustomCallItem,
    FunctionCallItem,
    MessageItem,
    OutputItem,
    ReasoningItem,
    SearchCallItem,
)
from herder.api.responses.shapes import Json, new_id
from herder.api.responses.tools import Target
from herder.core.errors import HerderError
from herder.core.events import Finish, PartKind, PartStart, PromptEcho, TokenLogprob, Usage

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_CALLS: Mapping[str, Callable[[EventStream, int, str, Target], OutputItem]] = {
    "function": FunctionCallItem,
    "custom": CustomCallItem,
    "tool_search": SearchCallItem,
}


class ResponseWriter:
    """Takes the events of one generation, or of several in a row.

    The end comes in two steps, so that the response can be stored between them: `completed`, `failed`
    or `cancelled` gives the final object, and `conclude` sends it.
    """

    def __init__(self, order: Order, write: Callable[[bytes], None] | None) -> None:
        self.id = new_id("resp")
        self.events = EventStream(write)
        self.output: list[Json] = []
        self.status = "queued" if order.background else "in_progress"
        self.incomplete_reason: str | None = None
        self._order = order
        self._created_at = int(time.time())
        self._open: OutputItem | None = None
        self._pieces: list[str] = []
        self._template = b""
        self._logprobs: list[TokenLogprob] = []

    def announce(self) -> None:
        """Starts the stream, if it has not started."""
        if self.events.write and not self.events.count:
            self.heartbeat()

    def leave_queue(self) -> None:
        self.status = "in_progress"
        self.heartbeat()

    def heartbeat(self) -> None:
        """A real event, since some clients time out on a stream of comments."""
        if not self.events.count:
            self.events.add("response.created", response=self.snapshot())
        self.events.add_state(self.snapshot())
        self.events.flush()

    def begin(self, choice: int, prompt: PromptEcho) -> None:
        self.announce()

    def open(self, choice: int, part: PartStart) -> None:
        item = self._open = self._new_item(part)
        self.add_item(item.item)
        item.open()
        self._pieces = item.pieces
        if item.templated and self.events.write and self._order.request.sampling.logprobs is None:
            self._template = delta_template(item.delta_event, item.delta_fields())
        self.events.flush()

    def delta(self, choice: int, text: str) -> None:
        events = self.events
        if self._template and events.write:
            self._pieces.append(text)
            events.write(self._template % (events.count, encode(text)))
            events.count += 1
        elif self._open:
            self._open.delta(text, self._logprobs)
            self._logprobs.clear()
            events.flush()

    def token_ids(self, choice: int, ids: Sequence[int]) -> None:
        """The API has no place for them."""

    def logprobs(self, choice: int, entries: Sequence[TokenLogprob]) -> None:
        if self._order.request.sampling.logprobs is not None:
            self._logprobs += entries

    def close(self, choice: int, complete: bool = True) -> None:
        item, self._open, self._template = self._open, None, b""
        if item:
            item.close(complete)
            self.finish_item(len(self.output) - 1, _ended(item, complete))
            self.events.flush()
            if not complete and "call_id" in item.item:
                self.incomplete_reason = _INCOMPLETE["length"]

    def finish(self, choice: int, finish: Finish) -> None:
        self.incomplete_reason = _INCOMPLETE.get(finish.reason, self.incomplete_reason)

    def add_item(self, item: Json) -> int:
        """Announces an item, and gives its index. Like `finish_item`, it leaves flushing to the caller."""
        self.announce()
        self.events.add("response.output_item.added", output_index=len(self.output), item=item)
        self.output.append(item)
        return len(self.output) - 1

    def finish_item(self, index: int, item: Json) -> None:
        self.output[index] = item
        self.events.add("response.output_item.done", output_index=index, item=item)

    def snapshot(self) -> Json:
        """With the items that are done."""
        return {
            "id": self.id,
            "object": "response",
            "created_at": self._created_at,
            "completed_at": None,
            "status": self.status,
            "error": None,
            "incomplete_details": None,
            "model": self._order.request.model,
            "output": [item for item in self.output if item.get("status") != "in_progress"],
            "usage": None,
            **self._order.echo,
        }

    def completed(self, usage: Usage) -> Json:
        if self.incomplete_reason:
            return self._final("incomplete", usage, incomplete_details={"reason": self.incomplete_reason})
        return self._final("completed", usage, completed_at=int(time.time()))

    def failed(self, usage: Usage, error: HerderError) -> Json:
        message = error.message.encode(errors="replace").decode()
        return self._final("failed", usage, error={"code": error.code, "message": message})

    def cancelled(self, usage: Usage) -> Json:
        return self._final("cancelled", usage)

    def conclude(self, response: Json) -> None:
        self.announce()
        self.events.add_state(response)
        self.events.flush()

    def _final(self, status: str, usage: Usage, **fields: object) -> Json:
        """What is still open gets no `done` event, since agents run a call as soon as they see one."""
        output = [
            item | {"status": "incomplete"} if item.get("status") == "in_progress" else item
            for item in self.output
        ]
        if self._open:
            output[-1] = _ended(self._open, complete=False)
        return self.snapshot() | {"status": status, "output": output, "usage": _usage_fields(usage), **fields}

    def _new_item(self, part: PartStart) -> OutputItem:
        order, index = self._order, len(self.output)
        if part.kind is PartKind.TEXT:
            return MessageItem(self.events, index, order.request.sampling.logprobs or 0)
        if part.kind is PartKind.REASONING:
            return ReasoningItem(self.events, index, order.pack_reasoning)
        target = order.tools.target(part.name)
        return _CALLS[target.kind](self.events, index, part.call_id, target)


def _ended(item: OutputItem, complete: bool) -> Json:
    return {**item.item, **item.filled(), "status": "completed" if complete else "incomplete"}


def _usage_fields(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
