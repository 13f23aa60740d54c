"""A completions reply, streamed or whole."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from herder.api.collector import Answer
from herder.api.completions.logprobs import LogprobColumns
from herder.api.openai_reply import ChunkStream, Extras, Json, choice_fields, finish_fields, whole_reply
from herder.core.call import Call
from herder.core.events import Finish, Output, PartStart, PromptEcho, Sink, TokenLogprob
from herder.core.request import Request

_KIND = "text_completion"


class CompletionsExchange(Struct):
    request: Request
    extras: Extras
    echo: bool

    def sink(self, call: Call, output: Output) -> Sink:
        if self.request.stream:
            return _CompletionsStream(call, output, self)
        return whole_reply(call, output, self.request, _KIND, self._choice)

    def opening(self, prompt: PromptEcho) -> tuple[str, LogprobColumns]:
        """The text and the logprobs that come before a choice's own."""
        columns = LogprobColumns(self.request.sampling.logprobs or 0)
        text = (prompt.text or "") if self.echo else ""
        if self.echo and self.request.sampling.logprobs is not None:
            columns.add_prompt(text, prompt.logprobs or ())
        return text, columns

    def _choice(self, index: int, answer: Answer) -> Json:
        echoed, columns = self.opening(answer.prompt)
        fields = choice_fields(index, {"text": echoed + answer.text()}) | _finish_fields(answer.finish)
        if self.request.sampling.logprobs is not None:
            columns.add(answer.logprobs)
            fields["logprobs"] = columns.take()
        if self.extras.token_ids:
            fields["token_ids"] = answer.ids
        return fields | self.extras.of_prompt(answer.prompt)


def _finish_fields(finish: Finish) -> Json:
    return finish_fields("stop" if finish.reason == "tool_calls" else finish.reason, finish)


class _CompletionsStream(ChunkStream):
    def __init__(self, call: Call, output: Output, exchange: CompletionsExchange) -> None:
        super().__init__(call, output, exchange.request, exchange.extras, _KIND)
        self._exchange = exchange
        self._columns: dict[int, LogprobColumns] = {}

    def begin(self, choice: int, prompt: PromptEcho) -> None:
        super().begin(choice, prompt)
        echoed, columns = self._exchange.opening(prompt)
        self._columns[choice] = columns
        fields = self._extras.of_prompt(prompt)
        if columns.tokens:
            fields["logprobs"] = columns.take()
        if echoed or fields:
            self._output.write(self._chunk(choice, {"text": echoed, **fields}))

    def open(self, choice: int, part: PartStart) -> None:
        self._frame_part(choice)

    def close(self, choice: int, complete: bool = True) -> None:
        """Plain text shows no parts."""

    def finish(self, choice: int, finish: Finish) -> None:
        self._output.write(self._chunk(choice, {"text": "", **_finish_fields(finish)}))

    def _content(self, choice: int, text: str | msgspec.Raw) -> Json:
        return {"text": text}

    def _word_logprobs(self, choice: int, entries: Sequence[TokenLogprob]) -> Json:
        columns = self._columns[choice]
        columns.add(entries)
        return columns.take()
