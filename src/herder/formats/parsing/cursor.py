"""A position in text that is still arriving.

Grammars are generators that read from a cursor and yield when they need more text. No step returns before
later text could no longer change its result, which is why the way that input is split never matters.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

from herder.formats.parsing.patterns import END, Found, Patterns

T = TypeVar("T")
Step: TypeAlias = Generator[None, None, T]
Write: TypeAlias = Callable[[str], None]

_SPACE = re.compile(r"[ \t\r\n]*")


class Cursor:
    __slots__ = ("_mark", "_since_mark", "at", "ended", "idle", "text")

    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False
        self.idle: Patterns | None = None
        """What `scan` is looking for, while it waits with nothing held back."""
        self._mark: int | None = None
        self._since_mark: list[str] = []

    def extend(self, text: str) -> None:
        if self._mark is not None:
            self._since_mark.append(self.text[self._mark : self.at])
            self._mark = 0
        self.text = self.text[self.at :] + text
        self.at = 0

    def end(self) -> None:
        self.extend(END)
        self.ended = True

    def mark(self) -> None:
        self._since_mark.clear()
        self._mark = self.at

    def unmark(self) -> str:
        """Returns what was read since the mark."""
        read = "" if self._mark is None else "".join(self._since_mark) + self.text[self._mark : self.at]
        self._since_mark.clear()
        self._mark = None
        return read

    def unread(self, text: str) -> None:
        """Steps back over `text`, which is what was read last."""
        if len(text) <= self.at:
            self.at -= len(text)
            return
        if self._mark is not None:
            self._since_mark, self._mark = [self.unmark().removesuffix(text)], 0
        self.text, self.at = text + self.text[self.at :], 0

    def peek(self) -> Step[str]:
        """The next character, or `END`."""
        while self.at == len(self.text):
            yield
        return self.text[self.at]

    def sees(self, literal: str) -> Step[bool]:
        while len(self.text) - self.at < len(literal) and literal.startswith(self.text[self.at :]):
            yield
        return self.text.startswith(literal, self.at)

    def skip(self, literal: str) -> Step[bool]:
        seen = yield from self.sees(literal)
        if seen:
            self.at += len(literal)
        return seen

    def copy(self, run: re.Pattern[str], write: Write) -> Step[str]:
        """Passes on text for as long as `run` matches it, and returns the next character."""
        while True:
            match = run.match(self.text, self.at)
            if match and match.end() > self.at:
                self.at = match.end()
                write(match[0])
            elif self.at < len(self.text):
                return self.text[self.at]
            if self.at == len(self.text):
                yield

    def take(self, run: re.Pattern[str] = _SPACE) -> Step[str]:
        pieces: list[str] = []
        yield from self.copy(run, pieces.append)
        return "".join(pieces)

    def look(self, patterns: Patterns) -> Step[Found | None]:
        """What stands next, after any white space. Nothing is consumed."""
        while match := patterns.after_space.match(self.text, self.at):
            if (found := patterns.whole(match)) or self.ended:
                return found
            yield
        return None

    def match(self, patterns: Patterns) -> Step[Found | None]:
        found = yield from self.look(patterns)
        if found:
            self.at += len(found.text)
        return found

    def scan(self, patterns: Patterns, write: Write) -> Step[Found | None]:
        """Passes on the text before the next match and stops there. None means that the output ended."""
        search = patterns.anywhere.search
        while True:
            text = self.text
            match = search(text, self.at)
            stop = match.start() if match else len(text) - self.ended
            if stop > self.at:
                write(text[self.at : stop])
                self.at = stop
            found = patterns.whole(match) if match else None
            if found or self.ended:
                return found
            self.idle = None if match else patterns
            yield
            self.idle = None


def read_whole(text: str, grammar: Callable[[Cursor], Step[T]]) -> T:
    cursor = Cursor()
    cursor.extend(text)
    cursor.end()
    try:
        next(grammar(cursor))
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("a grammar waited for text after the end")
