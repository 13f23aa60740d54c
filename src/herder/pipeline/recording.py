"""Events held back, so that an answer that nobody has seen yet can be started again."""

from collections.abc import Callable, Sequence
from operator import methodcaller

from herder.core.events import Events, Finish, PartStart, PromptEcho, TokenLogprob


class Recording:
    def __init__(self) -> None:
        self._events: list[Callable[[Events], None]] = []

    def play(self, events: Events) -> None:
        for event in self._events:
            event(events)

    def begin(self, choice: int, prompt: PromptEcho) -> None:
        self._events.append(methodcaller("begin", choice, prompt))

    def open(self, choice: int, part: PartStart) -> None:
        self._events.append(methodcaller("open", choice, part))

    def delta(self, choice: int, text: str) -> None:
        self._events.append(methodcaller("delta", choice, text))

    def token_ids(self, choice: int, ids: Sequence[int]) -> None:
        self._events.append(methodcaller("token_ids", choice, ids))

    def logprobs(self, choice: int, entries: Sequence[TokenLogprob]) -> None:
        self._events.append(methodcaller("logprobs", choice, entries))

    def close(self, choice: int, complete: bool = True) -> None:
        self._events.append(methodcaller("close", choice, complete))

    def finish(self, choice: int, finish: Finish) -> None:
        self._events.append(methodcaller("finish", choice, finish))
