"""Parses a reply that is already whole, with the same parser that reads streams."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from herder.core.events import PartKind, PartStart
from herder.core.request import Tool, ToolChoice
from herder.formats.parsing.parser import Grammar, Parser
from herder.formats.parsing.parts import Toolbox


@dataclass
class ParsedPart:
    start: PartStart
    pieces: list[str] = field(default_factory=list)
    complete: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Parsed:
    """The parts of one choice, collected from its events."""

    def __init__(self) -> None:
        self.parts: list[ParsedPart] = []

    def text(self, kind: PartKind) -> str:
        return "".join(part.text for part in self.parts if part.start.kind is kind)

    def calls(self) -> list[ParsedPart]:
        return [part for part in self.parts if part.start.kind is PartKind.TOOL_CALL]

    def open(self, choice: int, part: PartStart) -> None:
        self.parts.append(ParsedPart(part))

    def delta(self, choice: int, text: str) -> None:
        self.parts[-1].pieces.append(text)

    def close(self, choice: int, complete: bool = True) -> None:
        self.parts[-1].complete = complete


def parse(grammar: Grammar, text: str, tools: Iterable[Tool] = (), thinking: bool = False) -> Parsed:
    parsed = Parsed()
    parser = Parser(grammar, Toolbox(tools, ToolChoice(), new_id=str), parsed, thinking=thinking)
    parser.feed(text)
    parser.finish()
    return parsed
