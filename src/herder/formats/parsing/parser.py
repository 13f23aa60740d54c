"""The one parser of replies: text goes in, in pieces of any size, and parts come out."""

import re
from collections.abc import Iterable
from typing import Protocol

from herder.formats.parsing.cursor import Cursor, Step
from herder.formats.parsing.parts import PartEvents, Parts, Toolbox
from herder.formats.parsing.patterns import END, Patterns, first_character


class Grammar(Protocol):
    prose: "Prose"

    def read(self, cursor: Cursor, parts: Parts, toolbox: Toolbox) -> Step[None]:
        """Returns at the end of the output, or at a call beyond those that the toolbox allows."""


class Prose:
    """The markers that interrupt text and reasoning."""

    def __init__(self, markers: Iterable[str]) -> None:
        self.markers = Patterns(*markers)
        starts = {first_character(marker) for marker in self.markers.alternatives} | {END}
        self.alert = re.compile(f"[{re.escape(''.join(sorted(starts)))}]").search


class Parser:
    __slots__ = ("_alert", "_cursor", "_idle", "_markers", "_steps", "_write", "parts", "stopped")

    def __init__(
        self, grammar: Grammar, toolbox: Toolbox, events: PartEvents, choice: int = 0, thinking: bool = False
    ) -> None:
        self.parts = Parts(events, choice, thinking)
        self.stopped = False
        """The reply went on to a call that it may not make. Further text is ignored."""
        self._cursor = Cursor()
        self._steps = grammar.read(self._cursor, self.parts, toolbox)
        self._markers = grammar.prose.markers
        self._alert = grammar.prose.alert
        self._write = self.parts.write
        self._idle = False

    def feed(self, text: str) -> None:
        if not self.feed_plain(text):
            self.read(text)
            self.parts.flush()

    def feed_plain(self, text: str) -> bool:
        """Takes the text only if it cannot touch a marker, which is so for most tokens."""
        if not self._idle or self._alert(text):
            return False
        if text:
            self._write(text)
        return True

    def read(self, text: str) -> None:
        """Arguments are gathered until `parts.flush`."""
        if not self.stopped:
            self._cursor.extend(text.replace(END, "\ufffd"))
            self.stopped = next(self._steps, True) is True
            self._idle = self._cursor.idle is self._markers

    def finish(self, cut_off: bool = False) -> None:
        self._cursor.end()
        next(self._steps, None)
        self.parts.finish(complete=not cut_off)

    @property
    def called_tools(self) -> bool:
        """Whether there were calls, and all of them are whole."""
        return self.parts.calls > 0 and not self.parts.broken_calls
