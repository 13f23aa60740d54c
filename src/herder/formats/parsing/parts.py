"""Turns what a grammar reads into legal events: one part at a time, and none of them empty."""

import re
from collections.abc import Callable, Iterable
from typing import Protocol

from herder.core.events import REASONING, TEXT, PartKind, PartStart
from herder.core.request import Tool, ToolChoice
from herder.formats.parsing.quoting import Quoting

_BLANK_LINES = re.compile(r"\A\s*\n")


class PartEvents(Protocol):
    """The share of `Events` that parsers call."""

    def open(self, choice: int, part: PartStart) -> None: ...

    def delta(self, choice: int, text: str) -> None: ...

    def close(self, choice: int, complete: bool = True) -> None: ...


class Toolbox:
    """The calls that one reply may make."""

    __slots__ = ("allowed", "new_id", "parallel", "schemas")

    def __init__(self, tools: Iterable[Tool], choice: ToolChoice, new_id: Callable[[str], str]) -> None:
        self.schemas = {tool.name: tool.parameters for tool in tools}
        self.allowed = () if choice.mode == "none" else choice.names
        self.parallel = choice.parallel
        self.new_id = new_id

    def permits(self, name: str, certain: bool) -> bool:
        """A call that is certainly meant as one may name an unknown tool: the client tells the model so."""
        if self.allowed is not None:
            return name in self.allowed
        return name in self.schemas or (certain and bool(name))


class Parts:
    """Newlines next to a marker are the template's layout, so they are held until text follows them."""

    def __init__(self, events: PartEvents, choice: int, thinking: bool) -> None:
        self.thinking = thinking
        self.written = False
        """Whether the current stretch of text or reasoning holds more than white space."""
        self.quoting = Quoting()
        self.calls = 0
        self.broken_calls = 0
        self._events = events
        self._choice = choice
        self._note = self.quoting.note
        self._blank: list[str] = []
        self._newlines = 0
        self._after_marker = thinking
        self._arguments: list[str] = []
        self.write_arguments = self._arguments.append

    def write(self, text: str) -> None:
        self._note(text)
        if self.written and not self._newlines and text[-1] != "\n":
            self._events.delta(self._choice, text)
            return
        if not self.written:
            self._blank.append(text)
            if text.isspace():
                return
            text = "".join(self._blank)
            self._open()
            if self._after_marker:
                text = _BLANK_LINES.sub("", text)
        if kept := text.rstrip("\n"):
            self._events.delta(self._choice, "\n" * self._newlines + kept)
            self._newlines = 0
        self._newlines += len(text) - len(kept)

    def switch(self, thinking: bool) -> None:
        """Ends the current stretch of text or reasoning."""
        if self.written:
            self._events.close(self._choice)
        self.thinking = thinking
        self.written = False
        self.quoting.reset()
        self._blank.clear()
        self._newlines = 0
        self._after_marker = True

    def open_call(self, call_id: str, name: str) -> None:
        self.switch(self.thinking)
        self._events.open(self._choice, PartStart(PartKind.TOOL_CALL, call_id, name))

    def flush(self) -> None:
        """Sends the arguments read so far as one delta."""
        if text := "".join(self._arguments):
            self._events.delta(self._choice, text)
        self._arguments.clear()

    def close_call(self, complete: bool) -> None:
        self.flush()
        self.calls += 1
        self.broken_calls += not complete
        self._events.close(self._choice, complete)

    def finish(self, complete: bool) -> None:
        rest = "\n" * self._newlines
        if self._blank and not self._after_marker:
            rest = "".join(self._blank)
            self._open()
        if rest:
            self._events.delta(self._choice, rest)
        if self.written:
            self._events.close(self._choice, complete)

    def _open(self) -> None:
        self._blank.clear()
        self.written = True
        self._events.open(self._choice, REASONING if self.thinking else TEXT)
