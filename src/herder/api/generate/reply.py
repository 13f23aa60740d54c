"""A `/generate` reply, streamed or whole."""

import time
from collections.abc import Sequence

from msgspec import Raw, Struct
from msgspec.json import encode

from herder.api.collector import Answer, Collector
from herder.api.logprobs import finite, token_text
from herder.api.openai_errors import error_body, error_event
from herder.api.sse import DONE, HEARTBEAT, HOLE, data_event
from herder.core.call import Call
from herder.core.errors import HerderError
from herder.core.events import Finish, Output, PartStart, PromptEcho, Sink, TokenLogprob, Usage
from herder.core.request import Request

Json = dict[str, object]


class GenerateExchange(Struct):
    request: Request
    batch: bool
    logprob_start: int
    """The first prompt position whose logprob is shown; -1 shows none."""
    text_in_logprobs: bool

    def sink(self, call: Call, output: Output) -> Sink:
        wording = _Wording(self, call.id, time.monotonic())
        if self.request.stream:
            return _GenerateStream(output, wording)
        return Collector(output, self.request.choices, wording.body, error_body)


class _Wording(Struct):
    exchange: GenerateExchange
    call_id: str
    started: float

    def body(self, answers: list[Answer], usage: Usage) -> object:
        results = []
        for index, answer in enumerate(answers):
            meta = self.final_meta(index, answer) | self.logprobs(answer.prompt, answer.logprobs)
            results.append({"text": answer.text(), "output_ids": answer.ids, "meta_info": meta})
        return results if self.exchange.batch or len(results) > 1 else results[0]

    def meta(self, index: int, answer: Answer) -> Json:
        request = self.exchange.request
        return {
            "id": self.call_id if request.choices == 1 else f"{self.call_id}-{index}",
            "finish_reason": None,
            "prompt_tokens": len(answer.prompt.ids),
            "weight_version": "default",
            "completion_tokens": len(answer.ids),
            "cached_tokens": answer.prompt.cached_tokens,
        }

    def final_meta(self, index: int, answer: Answer) -> Json:
        finish = answer.finish
        meta = self.meta(index, answer)
        meta["completion_tokens"] = tokens = finish.completion_tokens or len(answer.ids)
        meta["e2e_latency"] = time.monotonic() - self.started
        if finish.reason in ("stop", "tool_calls"):
            meta["finish_reason"] = {"type": "stop", "matched": finish.matched}
        else:
            meta["finish_reason"] = {"type": finish.reason, "length": tokens}
        if finish.matched is not None:
            meta["matched_stop"] = finish.matched
        if finish.cumulative_logprob is not None:
            meta["cumulative_logprob"] = finish.cumulative_logprob
        return meta

    def logprobs(self, prompt: PromptEcho, output: Sequence[TokenLogprob]) -> Json:
        if self.exchange.request.sampling.logprobs is None:
            return {}
        start = self.exchange.logprob_start
        shown = (prompt.logprobs or ())[start:] if start >= 0 else ()
        return self.columns("input", shown) | self.columns("output", output)

    def columns(self, side: str, entries: Sequence[TokenLogprob]) -> Json:
        fields: Json = {f"{side}_token_logprobs": [self._triple(entry) for entry in entries]}
        if count := self.exchange.request.sampling.logprobs:
            fields[f"{side}_top_logprobs"] = [
                [self._triple(other) for other in entry.alternatives[:count]] or None for entry in entries
            ]
        return fields

    def _triple(self, entry: TokenLogprob) -> tuple[float | None, int, str | None]:
        logprob = None if entry.logprob is None else finite(entry.logprob)
        return logprob, entry.id, token_text(entry) if self.exchange.text_in_logprobs else None


class _Streamed(Struct):
    """One choice. Each event repeats all text and logprobs so far, so those are kept encoded."""

    answer: Answer
    template: bytes
    text: bytearray
    columns: dict[str, bytearray]
    ids_sent: int = 0

    def logprobs(self) -> Json:
        return {key: Raw(b"[" + items + b"]") for key, items in self.columns.items()}

    def new_ids(self) -> list[int]:
        ids = self.answer.ids[self.ids_sent :]
        self.ids_sent += len(ids)
        return ids


class _GenerateStream:
    def __init__(self, output: Output, wording: _Wording) -> None:
        self._output = output
        self._wording = wording
        self._choices: dict[int, _Streamed] = {}

    def begin(self, choice: int, prompt: PromptEcho) -> None:
        answer = Answer(prompt)
        meta = self._wording.meta(choice, answer) | {"completion_tokens": Raw(HOLE)}
        event = _event(choice, HOLE, Raw(HOLE), meta)
        template = event.replace(b"%", b"%%").replace(HOLE, b"%b", 2).replace(HOLE, b"%d")
        columns = {
            key: bytearray(encode(items)[1:-1]) for key, items in self._wording.logprobs(prompt, ()).items()
        }
        self._choices[choice] = _Streamed(answer, template, bytearray(), columns)

    def open(self, choice: int, part: PartStart) -> None:
        """Plain text shows no parts."""

    def delta(self, choice: int, text: str) -> None:
        state = self._choices[choice]
        state.text += encode(text)[1:-1]
        ids = state.new_ids()
        if state.columns:
            meta = self._wording.meta(choice, state.answer) | state.logprobs()
            self._output.write(_event(choice, state.text, ids, meta))
        else:
            self._output.write(state.template % (state.text, encode(ids), state.ids_sent))

    def token_ids(self, choice: int, ids: Sequence[int]) -> None:
        self._choices[choice].answer.ids.extend(ids)

    def logprobs(self, choice: int, entries: Sequence[TokenLogprob]) -> None:
        columns = self._choices[choice].columns
        if columns and entries:
            for key, items in self._wording.columns("output", entries).items():
                columns[key] += (b"," if columns[key] else b"") + encode(items)[1:-1]

    def close(self, choice: int, complete: bool = True) -> None:
        """Plain text shows no parts."""

    def finish(self, choice: int, finish: Finish) -> None:
        state = self._choices.pop(choice)
        state.answer.finish = finish
        meta = self._wording.final_meta(choice, state.answer) | state.logprobs()
        self._output.write(_event(choice, state.text, state.new_ids(), meta))

    def heartbeat(self) -> None:
        self._output.write(HEARTBEAT)

    def end(self, usage: Usage) -> None:
        self._output.write(DONE)

    def fail(self, error: HerderError) -> None:
        self._output.write(error_event(error))


def _event(choice: int, escaped_text: bytes | bytearray, ids: list[int] | Raw, meta: Json) -> bytes:
    text = Raw(b'"' + escaped_text + b'"')
    return data_event({"text": text, "output_ids": ids, "meta_info": meta, "index": choice})
