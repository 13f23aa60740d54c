"""Each kind of item that a model writes, from its first event to its last."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate

from herder.api.logprobs import token_logprobs
from herder.api.responses.content import text_part
from herder.api.responses.custom_input import CustomInput
from herder.api.responses.events import EventStream
from herder.api.responses.shapes import Json, new_id, pack_text
from herder.api.responses.tools import Target
from herder.core.arguments import arguments_of
from herder.core.events import TokenLogprob


class OutputItem(ABC):
    delta_event: str
    templated = True
    """Whether the model's text goes into the events as it is."""

    def __init__(self, events: EventStream, index: int, item: Json, **place: int) -> None:
        self.item = item
        """As announced, with nothing in it yet."""
        self.pieces: list[str] = []
        self._events = events
        self._place = {"item_id": item["id"], "output_index": index, **place}

    def delta_fields(self) -> Json:
        return self._place

    def delta(self, text: str, logprobs: Sequence[TokenLogprob]) -> None:
        self.pieces.append(text)
        self._events.add(self.delta_event, **self._place, delta=text)

    def open(self) -> None:  # noqa: B027
        """Adds the events between the item's announcement and its first delta."""

    @abstractmethod
    def close(self, complete: bool) -> None:
        """Adds the events after its last delta."""

    @abstractmethod
    def filled(self) -> Json:
        """The fields that hold what the model has written."""

    @property
    def text(self) -> str:
        self.pieces[:] = ["".join(self.pieces)]
        return self.pieces[0]


def _blank(kind: str, prefix: str, **fields: object) -> Json:
    return {"type": kind, "id": new_id(prefix), "status": "in_progress", **fields}


def _from_start_of(text: str, logprobs: Sequence[TokenLogprob]) -> Sequence[TokenLogprob]:
    """Without the tokens before the text, such as the marker that ends a thought."""
    start = b"".join(each.piece for each in logprobs).rfind(text.encode())
    ends = accumulate(len(each.piece) for each in logprobs)
    return [each for each, end in zip(logprobs, ends, strict=True) if end > start]


class MessageItem(OutputItem):
    delta_event = "response.output_text.delta"

    def __init__(self, events: EventStream, index: int, alternatives: int) -> None:
        super().__init__(
            events, index, _blank("message", "msg", role="assistant", content=[]), content_index=0
        )
        self._alternatives = alternatives
        self._logprobs: list[Json] = []

    def delta_fields(self) -> Json:
        return {**self._place, "logprobs": []}

    def delta(self, text: str, logprobs: Sequence[TokenLogprob]) -> None:
        if logprobs and not self.pieces:
            logprobs = _from_start_of(text, logprobs)
        worded = token_logprobs(logprobs, self._alternatives) if logprobs else []
        self.pieces.append(text)
        self._logprobs += worded
        self._events.add(self.delta_event, **self._place, logprobs=worded, delta=text)

    def open(self) -> None:
        self._events.add("response.content_part.added", **self._place, part=text_part("", "assistant"))

    def close(self, complete: bool) -> None:
        self._events.add("response.output_text.done", **self._place, text=self.text, logprobs=self._logprobs)
        self._events.add("response.content_part.done", **self._place, part=self.filled()["content"][0])

    def filled(self) -> Json:
        return {"content": [text_part(self.text, "assistant") | {"logprobs": self._logprobs}]}


class ReasoningItem(OutputItem):
    """Streamed as the summary: OpenAI and Open Responses give the content's events different names."""

    delta_event = "response.reasoning_summary_text.delta"

    def __init__(self, events: EventStream, index: int, packed: bool) -> None:
        super().__init__(events, index, _blank("reasoning", "rs", summary=[], content=[]), summary_index=0)
        self._packed = packed

    def open(self) -> None:
        self._events.add("response.reasoning_summary_part.added", **self._place, part=self._summary())

    def close(self, complete: bool) -> None:
        self._events.add("response.reasoning_summary_text.done", **self._place, text=self.text)
        self._events.add("response.reasoning_summary_part.done", **self._place, part=self._summary())

    def filled(self) -> Json:
        fields: Json = {
            "summary": [self._summary()],
            "content": [{"type": "reasoning_text", "text": self.text}],
        }
        if self._packed:
            fields["encrypted_content"] = pack_text(self.text)
        return fields

    def _summary(self) -> Json:
        return {"type": "summary_text", "text": self.text}


def _call_fields(call_id: str, target: Target) -> Json:
    namespace = {"namespace": target.namespace} if target.namespace else {}
    return {"call_id": call_id or new_id("call"), "name": target.name, **namespace}


class FunctionCallItem(OutputItem):
    delta_event = "response.function_call_arguments.delta"

    def __init__(self, events: EventStream, index: int, call_id: str, target: Target) -> None:
        super().__init__(
            events, index, _blank("function_call", "fc", **_call_fields(call_id, target), arguments="")
        )

    def close(self, complete: bool) -> None:
        if complete:
            if not self.text:
                self.delta("{}", ())
            fields = {**self._place, "name": self.item["name"], "arguments": self.text}
            self._events.add("response.function_call_arguments.done", **fields)

    def filled(self) -> Json:
        return {"arguments": self.text}


class SearchCallItem(OutputItem):
    """The API has no events for its arguments."""

    templated = False

    def __init__(self, events: EventStream, index: int, call_id: str, target: Target) -> None:
        call = {"call_id": call_id or new_id("call"), "execution": "client"}
        super().__init__(events, index, _blank("tool_search_call", "tsc", **call, arguments={}))

    def delta(self, text: str, logprobs: Sequence[TokenLogprob]) -> None:
        self.pieces.append(text)

    def close(self, complete: bool) -> None:
        pass

    def filled(self) -> Json:
        return {"arguments": arguments_of(self.text) or {}}


class CustomCallItem(OutputItem):
    delta_event = "response.custom_tool_call_input.delta"
    templated = False

    def __init__(self, events: EventStream, index: int, call_id: str, target: Target) -> None:
        super().__init__(
            events, index, _blank("custom_tool_call", "ctc", **_call_fields(call_id, target), input="")
        )
        self._input = CustomInput()

    def delta(self, text: str, logprobs: Sequence[TokenLogprob]) -> None:
        if text := self._input.feed(text):
            super().delta(text, ())

    def close(self, complete: bool) -> None:
        if complete:
            if rest := self._input.flush():
                super().delta(rest, ())
            self._events.add("response.custom_tool_call_input.done", **self._place, input=self.text)

    def filled(self) -> Json:
        return {"input": self.text}
