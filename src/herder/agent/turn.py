"""One generation within a tool loop."""

from collections.abc import Callable, Sequence

from herder.core.events import TEXT, Events, Finish, PartKind, PartStart, PromptEcho, TokenLogprob
from herder.core.request import Part, Reasoning, Text, ToolCall


class Turn:
    """Passes on all but the calls that are the gateway's to run, and leaves `finish` to the loop."""

    def __init__(
        self, events: Events, is_clients: Callable[[str], bool], on_begin: Callable[[PromptEcho], None]
    ) -> None:
        self.said: list[Part] = []
        self.calls: list[ToolCall] = []
        self.awaits_client = False
        self.ending = Finish("length")
        self._broken_call = False
        self._events = events
        self._is_clients = is_clients
        self._on_begin = on_begin
        self._part = TEXT
        self._pieces: list[str] = []
        self._held = False

    @property
    def cut_off(self) -> bool:
        return self._broken_call or self.ending.reason in ("length", "content_filter")

    def begin(self, choice: int, prompt: PromptEcho) -> None:
        self._on_begin(prompt)

    def open(self, choice: int, part: PartStart) -> None:
        self._part, self._pieces = part, []
        self._held = part.kind is PartKind.TOOL_CALL and not self._is_clients(part.name)
        if not self._held:
            self._events.open(choice, part)

    def delta(self, choice: int, text: str) -> None:
        self._pieces.append(text)
        if not self._held:
            self._events.delta(choice, text)

    def token_ids(self, choice: int, ids: Sequence[int]) -> None:
        self._events.token_ids(choice, ids)

    def logprobs(self, choice: int, entries: Sequence[TokenLogprob]) -> None:
        if not self._held:
            self._events.logprobs(choice, entries)

    def close(self, choice: int, complete: bool = True) -> None:
        part, text = self._part, "".join(self._pieces)
        if part.kind is not PartKind.TOOL_CALL:
            self.said.append(Text(text) if part.kind is PartKind.TEXT else Reasoning(text))
        else:
            self._broken_call |= not complete
            if self._held:
                self.calls.append(ToolCall(part.call_id, part.name, text or ("{}" if complete else "")))
            else:
                self.awaits_client = True
        if not self._held:
            self._events.close(choice, complete)
        self._held = False

    def finish(self, choice: int, finish: Finish) -> None:
        self.ending = finish
