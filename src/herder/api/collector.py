"""The sink behind every reply that is not streamed."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import msgspec
from msgspec import Struct, field

from herder.core.errors import HerderError
from herder.core.events import Finish, Output, PartKind, PartStart, PromptEcho, TokenLogprob, Usage


class AnswerPart(Struct):
    start: PartStart
    pieces: list[str] = field(default_factory=list)
    complete: bool = False


class Answer(Struct):
    """One choice's events."""

    prompt: PromptEcho = PromptEcho()
    parts: list[AnswerPart] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    finish: Finish = Finish("length")

    def text(self, kind: PartKind | None = None) -> str:
        """Of the parts of one kind, or of all."""
        pieces = []
        for part in self.parts:
            if kind is None or part.start.kind is kind:
                pieces += part.pieces
        return "".join(pieces)


class Collector:
    def __init__(
        self,
        output: Output,
        choices: int,
        body: Callable[[list[Answer], Usage], object],
        error_body: Callable[[HerderError], bytes],
    ) -> None:
        self._output = output
        self._choices = range(choices)
        self._answers: defaultdict[int, Answer] = defaultdict(Answer)
        self._body = body
        self._error_body = error_body

    def begin(self, choice: int, prompt: PromptEcho) -> None:
        self._answers[choice] = Answer(prompt)

    def open(self, choice: int, part: PartStart) -> None:
        self._answers[choice].parts.append(AnswerPart(part))

    def delta(self, choice: int, text: str) -> None:
        self._answers[choice].parts[-1].pieces.append(text)

    def token_ids(self, choice: int, ids: Sequence[int]) -> None:
        self._answers[choice].ids.extend(ids)

    def logprobs(self, choice: int, entries: Sequence[TokenLogprob]) -> None:
        self._answers[choice].logprobs.extend(entries)

    def close(self, choice: int, complete: bool = True) -> None:
        self._answers[choice].parts[-1].complete = complete

    def finish(self, choice: int, finish: Finish) -> None:
        self._answers[choice].finish = finish

    def heartbeat(self) -> None:
        """A JSON body has no room for one."""

    def end(self, usage: Usage) -> None:
        answers = [self._answers[choice] for choice in self._choices]
        self._output.send(msgspec.json.encode(self._body(answers, usage)))

    def fail(self, error: HerderError) -> None:
        self._output.send(self._error_body(error), error.status)
