"""A chat reply, streamed or whole."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from herder.api.collector import Answer
from herder.api.logprobs import token_logprobs
from herder.api.openai_reply import ChunkStream, Extras, Json, choice_fields, finish_fields, whole_reply
from herder.core.call import Call
from herder.core.events import Finish, Output, PartKind, PartStart, PromptEcho, Sink, TokenLogprob
from herder.core.request import Request


class ChatExchange(Struct):
    request: Request
    extras: Extras
    legacy_functions: bool

    def sink(self, call: Call, output: Output) -> Sink:
        if self.request.stream:
            return _ChatStream(call, output, self)
        return whole_reply(call, output, self.request, "chat.completion", self._choice, self.extras.of_prompt)

    def _choice(self, index: int, answer: Answer) -> Json:
        calls = _Calls(self.legacy_functions)
        message: Json = {"role": "assistant", "content": answer.text(PartKind.TEXT), "refusal": None}
        if reasoning := answer.text(PartKind.REASONING):
            message["reasoning_content"] = reasoning
        tool_calls = []
        for part in answer.parts:
            if part.start.kind is PartKind.TOOL_CALL:
                calls.count += 1
                calls.cut_off |= not part.complete
                call = _tool_call(part.start, "".join(part.pieces))
                if calls.index < 0:
                    message["function_call"] = call["function"]
                else:
                    tool_calls.append(call)
        if tool_calls:
            message["tool_calls"] = tool_calls
        if calls.count and not message["content"]:
            message["content"] = None
        fields = choice_fields(index, {"message": message}) | calls.finish_fields(answer.finish)
        if self.request.sampling.logprobs is not None:
            fields["logprobs"] = _logprobs(answer.logprobs, self.request.sampling.logprobs)
        if self.extras.token_ids:
            fields["token_ids"] = answer.ids
        return fields


class _Calls(Struct):
    """One choice's tool calls so far."""

    legacy: bool
    count: int = 0
    cut_off: bool = False

    @property
    def index(self) -> int:
        """Of the latest call in `tool_calls`; -1 for the one that the legacy `function_call` holds."""
        return self.count - 1 - self.legacy

    def finish_fields(self, finish: Finish) -> Json:
        reason: str = finish.reason
        if self.count and reason in ("stop", "tool_calls"):
            reason = "length" if self.cut_off else "function_call" if self.legacy else "tool_calls"
        return finish_fields(reason, finish)


def _tool_call(part: PartStart, arguments: str) -> Json:
    return {"id": part.call_id, "type": "function", "function": {"name": part.name, "arguments": arguments}}


def _logprobs(entries: Sequence[TokenLogprob], alternatives: int) -> Json:
    return {"content": token_logprobs(entries, alternatives), "refusal": None}


class _ChatStream(ChunkStream):
    def __init__(self, call: Call, output: Output, exchange: ChatExchange) -> None:
        request = exchange.request
        super().__init__(call, output, request, exchange.extras, "chat.completion.chunk")
        self._alternatives = request.sampling.logprobs or 0
        self._calls = [_Calls(exchange.legacy_functions) for _ in range(request.choices)]
        self._open = [PartKind.TEXT] * request.choices
        self._introduced = False

    def begin(self, choice: int, prompt: PromptEcho) -> None:
        if self._introduced:
            return
        # All choices are introduced at once: the SDK's accumulator needs them to first appear in order.
        self._introduced = True
        role: Json = {"delta": {"role": "assistant", "content": ""}}
        chunks = []
        for index in range(len(self._open)):
            super().begin(index, prompt)
            chunks.append(self._chunk(index, role, None if index else self._extras.of_prompt(prompt)))
        self._output.write(b"".join(chunks))

    def open(self, choice: int, part: PartStart) -> None:
        self._open[choice] = part.kind
        if part.kind is PartKind.TOOL_CALL:
            self._calls[choice].count += 1
            self._output.write(self._chunk(choice, self._call_delta(choice, _tool_call(part, ""))))
        self._frame_part(choice)

    def close(self, choice: int, complete: bool = True) -> None:
        if not complete and self._open[choice] is PartKind.TOOL_CALL:
            self._calls[choice].cut_off = True

    def finish(self, choice: int, finish: Finish) -> None:
        self._output.write(self._chunk(choice, {"delta": {}, **self._calls[choice].finish_fields(finish)}))

    def _content(self, choice: int, text: str | msgspec.Raw) -> Json:
        kind = self._open[choice]
        if kind is PartKind.TOOL_CALL:
            return self._call_delta(choice, {"function": {"arguments": text}})
        return {"delta": {"content" if kind is PartKind.TEXT else "reasoning_content": text}}

    def _call_delta(self, choice: int, call: Json) -> Json:
        index = self._calls[choice].index
        if index < 0:
            return {"delta": {"function_call": call["function"]}}
        return {"delta": {"tool_calls": [{"index": index, **call}]}}

    def _word_logprobs(self, choice: int, entries: Sequence[TokenLogprob]) -> Json:
        return _logprobs(entries, self._alternatives)
