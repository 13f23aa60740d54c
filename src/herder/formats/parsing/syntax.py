"""How a model family writes its calls and its thoughts, as data. The fields are `patterns`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Protocol

from herder.core.prompt import ENDING_CHARS
from herder.formats.parsing.cursor import Cursor, Step
from herder.formats.parsing.patterns import Patterns, fill
from herder.formats.parsing.values import Schema

IdShape = Literal["any", "short", "indexed"]
"""Mistral's ids are nine letters or digits, and Kimi's are `functions.NAME:INDEX`."""


class Candidate(Protocol):
    """What may turn out to be a call. Until `open` accepts it, it can still come back as text."""

    name: str
    """From the call's head, if that has one."""
    certain: bool
    write: Callable[[str], None]

    def open(self, name: str) -> bool: ...

    def schema(self) -> Schema: ...


class Body(Protocol):
    """The grammar of what stands between a call's head and its tail."""

    def read(self, cursor: Cursor, call: Candidate, syntax: "CallSyntax") -> Step[bool]:
        """Opens the call and writes its arguments. True if they are whole."""

    def spell(self, name: str, arguments: dict[str, Any]) -> str: ...

    def frame(self, name: str) -> tuple[str, str]:
        """The text around arguments that are a JSON object. Every body reads one, for strict tools."""
        return "", ""


@dataclass(frozen=True, kw_only=True)
class CallSyntax:
    """`open`, then any number of `head body tail` with `separator` between them, then `close`."""

    open: str = ""
    head: str = "{here}{"
    body: Body
    tail: str = ""
    separator: str = ""
    close: str = ""
    certain: bool = True
    """False where ordinary text may look the same, so that only a declared tool's name makes it a call."""

    @property
    def start(self) -> str:
        return f"{self.open} {self.head}".strip()

    @cached_property
    def tails(self) -> Patterns:
        # Models miscount the braces that close nested JSON.
        return Patterns(self.tail, "} " + self.tail) if self.tail else Patterns()

    @cached_property
    def sequels(self) -> Patterns:
        """The next call, and then the ways to close the list."""
        closes = (f"{slip} {self.close}" for slip in ("", self.separator, "}") if self.close)
        return Patterns(f"{self.separator} {self.head}", *closes)

    @property
    def marker(self) -> str:
        """The text that starts every call and nothing else, or "" if there is none."""
        if not self.certain or self.separator:
            return ""
        return fill(self.head.partition("{name}")[0]).strip() or self.open.strip()

    def frames(self, name: str) -> list[tuple[str, str]]:
        """Each way to write the text around a call's JSON arguments, from the `marker` on if there is one."""
        head = fill(self.head, name=name)
        before, after = self.body.frame(name)
        if self.marker and head:
            return [(head + before, after + self.tail)]
        if self.marker:
            return [(self.open + before, after + self.close)]
        if head:
            return [(start + head, after) for start in sorted({self.open[-1:], self.separator})]
        # Other keys, or a new line, may come before the name.
        return [(before.removeprefix("{"), "")]

    def spell(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        spelled = (
            fill(self.head, name=name) + self.body.spell(name, arguments) + self.tail
            for name, arguments in calls
        )
        return self.open + self.separator.join(spelled) + self.close


@dataclass(frozen=True)
class ToolFormat:
    syntaxes: tuple[CallSyntax, ...]
    noise: tuple[str, ...] = ()
    """Markers that carry no meaning for the client."""
    lead: str = ""
    """The start of a marker that the prompt writes for the model."""
    ids: IdShape = "any"
    usual: CallSyntax | None = None

    @property
    def syntax(self) -> CallSyntax | None:
        """The one that the model is known to write, else the first."""
        return self.usual or next(iter(self.syntaxes), None)


@dataclass(frozen=True)
class ThoughtFormat:
    open: str
    close: str
    starts_inside: bool = False
    """Whether the model thinks first even where the prompt does not open the thought."""
    repeats: bool = False
    """Whether a further thought may follow the answer's text."""
    noise: tuple[str, ...] = ()
    answer: str = ""
    """What may open the answer, right after the thought."""
    only_first: bool = False
    """Whether the opening marker is mere text once the answer has begun."""

    def is_open_after(self, prompt: str) -> bool:
        return not self.is_closed_after(prompt) and (self.starts_inside or _ends_with(prompt, self.open))

    def is_closed_after(self, prompt: str) -> bool:
        return _ends_with(prompt, self.close)


def _ends_with(prompt: str, marker: str) -> bool:
    return prompt[-ENDING_CHARS:].rstrip().endswith(marker.strip())
