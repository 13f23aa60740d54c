"""Markers, written as a model writes them and matched on text that may stop anywhere.

In a pattern, white space matches any white space or none, as does the place before a `<`. And:

    {name} {type} {_}   a word, such as a tool's name
    {key}               a parameter's name, which may hold spaces and brackets
    {eol}               exactly one newline
    {end}               the end of the output
    {here}              what follows must be there, but is left unread
"""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

END = "\ud800"
"""Stands after the last character of the output. No decoded text holds a lone surrogate."""

_GAP = r"[ \t\r\n]{0,64}"
_PIECE = re.compile(r"\{(\w+)\}|(\s+)|(.)")
_WORD_ENDS = r"""\s<>"'`(){}\[\],=|"""
_KEY_ENDS = r'\n<>"'
_CHARACTERS = {"eol": "\n", "end": END}


class Found(NamedTuple):
    alternative: int
    text: str
    """The part of the match that reading it consumes."""
    slots: dict[str, str]


class Patterns:
    """Alternatives, of which the first that matches wins.

    Each character of the expression may also match the end of the text so far. So one search finds a whole
    match or the start of a possible one, and a whole match stays the same whatever text comes later.
    """

    def __init__(self, *alternatives: str) -> None:
        self.alternatives = tuple(pattern.strip() for pattern in alternatives)

    @cached_property
    def anywhere(self) -> re.Pattern[str]:
        return re.compile(self._expression)

    @cached_property
    def after_space(self) -> re.Pattern[str]:
        return re.compile(rf"{_GAP}(?:{self._expression}|\Z)")

    @cached_property
    def _expression(self) -> str:
        return "|".join(_translate(text, number) for number, text in enumerate(self.alternatives)) or "(?!)"

    def whole(self, match: re.Match[str]) -> Found | None:
        """None if the match is only the start of a possible one."""
        group, _, number = (match.lastgroup or "").rpartition("_")
        if group != "whole":
            return None
        slots = {
            name.rpartition("_")[0]: text for name, text in match.groupdict().items() if text is not None
        }
        end = match.start(f"here_{number}") if "here" in slots else match.end()
        return Found(int(number), match.string[match.start() : end], slots)


def first_character(pattern: str) -> str:
    return next(text for kind, text in _atoms(pattern.strip()) if kind == "character")


def literal_start(pattern: str) -> str:
    """The fixed text with which every match starts."""
    return re.split(r"\{\w+\}|\s|(?<=.)(?=<)", pattern.strip(), maxsplit=1)[0]


def fill(pattern: str, **slots: str) -> str:
    """The text that a model would write."""
    values = {"eol": "\n", "_": "0", **slots}
    return re.sub(r"\{(\w+)\}", lambda slot: values[slot[1]], pattern.partition("{here}")[0])


def _atoms(pattern: str) -> Iterator[tuple[str, str]]:
    previous = "gap"
    for slot, space, character in _PIECE.findall(pattern):
        if (space or character == "<") and previous != "gap":
            previous = "gap"
            yield previous, ""
        if character or slot in _CHARACTERS:
            previous = "character"
            yield previous, character or _CHARACTERS[slot]
        elif slot:
            previous = previous if slot == "here" else "slot"
            yield "slot", slot


def _translate(pattern: str, number: int) -> str:
    atoms = list(_atoms(pattern))
    pieces: list[str] = []
    named = {"_"}
    for position, (kind, text) in enumerate(atoms):
        started = position > (atoms[0] == ("slot", "here"))
        if kind == "gap":
            pieces.append(_GAP)
        elif kind == "character":
            piece = re.escape(text) + (f"(?P<whole_{number}>)" if position == len(atoms) - 1 else "")
            pieces.append(rf"(?:{piece}|\Z)" if started else piece)
        else:
            group = "(?:" if text in named else f"(?P<{text}_{number}>"
            named.add(text)
            ends = _KEY_ENDS if text == "key" else _WORD_ENDS
            pieces.append(f"{group})" if text == "here" else rf"{group}[^{ends}{END}]{{1,256}}|\Z)")
    if atoms[-1][0] != "character":
        raise ValueError(f"{pattern!r} must end in fixed text")
    return "".join(pieces)
