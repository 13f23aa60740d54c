"""Calls whose arguments are literals: a JSON object, alone or in an envelope, or Python's keywords."""

import json
from dataclasses import dataclass
from typing import Any

from herder.formats.parsing.cursor import Cursor, Step
from herder.formats.parsing.literals import JSON, PYTHON, Notation, quote
from herder.formats.parsing.patterns import END, Patterns
from herder.formats.parsing.syntax import Body, CallSyntax, Candidate
from herder.formats.parsing.values import as_json

_NAME_KEYS = ("name", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_IGNORED_KEYS = ("id", "tool_call_id", "type")
_KEYWORDS = Patterns(")", ", )", "{name} =", ", {name} =")
_COMMA = Patterns(",")
_BRACE = Patterns("}")


@dataclass(frozen=True)
class Arguments(Body):
    """`{"port": "Brest"}`, after a head that names the tool."""

    notation: Notation = JSON

    def read(self, cursor: Cursor, call: Candidate, syntax: CallSyntax) -> Step[bool]:
        yield from cursor.take()
        if (yield from cursor.peek()) not in ("{", END) or not call.open(call.name):
            return False
        return (yield from self.notation.read(cursor, call.write))

    def spell(self, name: str, arguments: dict[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)


@dataclass(frozen=True)
class Envelope(Body):
    """`{"name": "tide", "arguments": {"port": "Brest"}}`, in any order and under the usual other keys."""

    name_key: str = "name"
    arguments_key: str = "arguments"
    notation: Notation = JSON

    def read(self, cursor: Cursor, call: Candidate, syntax: CallSyntax) -> Step[bool]:
        yield from cursor.take()
        cursor.at += 1
        name = early_arguments = None
        while key := (yield from self._key(cursor)):
            if key in _ARGUMENT_KEYS and name and (yield from cursor.peek()) == "{":
                whole = call.open(name) and (yield from self.notation.read(cursor, call.write))
                if whole:
                    yield from self._skip_rest(cursor)
                return whole
            if not call.certain and key not in _NAME_KEYS + _ARGUMENT_KEYS + _IGNORED_KEYS:
                return False
            value = yield from self._value(cursor)
            if value is None:
                break
            if key in _NAME_KEYS and value[0] == '"':
                name = _text(value)
            elif key in _ARGUMENT_KEYS:
                early_arguments = value
            elif key not in _IGNORED_KEYS and early_arguments is None:
                # Perhaps arguments beside the name. Without real ones, the call would lose them.
                early_arguments = ""
        if not name or not (yield from cursor.skip("}")):
            if name and (yield from cursor.peek()) == END:
                call.open(name)
            return False
        arguments = "{}" if early_arguments is None and call.certain else _object(early_arguments)
        if arguments is None or not call.open(name):
            return False
        call.write(arguments)
        return True

    def spell(self, name: str, arguments: dict[str, Any]) -> str:
        return json.dumps({self.name_key: name, self.arguments_key: arguments}, ensure_ascii=False)

    def frame(self, name: str) -> tuple[str, str]:
        before, _, after = self.spell(name, {}).rpartition("{}")
        return before, after

    def _key(self, cursor: Cursor) -> Step[str | None]:
        yield from cursor.take()
        yield from cursor.skip(",")
        yield from cursor.take()
        pieces: list[str] = []
        if not (yield from self.notation.read_key(cursor, pieces.append)):
            return None
        return _text("".join(pieces).rpartition(":")[0])

    def _value(self, cursor: Cursor) -> Step[str | None]:
        pieces: list[str] = []
        return "".join(pieces) if (yield from self.notation.read(cursor, pieces.append)) else None

    def _skip_rest(self, cursor: Cursor) -> Step[None]:
        while (yield from cursor.match(_COMMA)) and (yield from self._key(cursor)):
            yield from self._value(cursor)
        yield from cursor.match(_BRACE)


@dataclass(frozen=True)
class Keyed(Envelope):
    """`{"tide": {"port": "Brest"}}`"""

    def read(self, cursor: Cursor, call: Candidate, syntax: CallSyntax) -> Step[bool]:
        yield from cursor.take()
        cursor.at += 1
        call.name = (yield from self._key(cursor)) or ""
        whole = yield from Arguments().read(cursor, call, syntax)
        if whole:
            yield from cursor.match(_BRACE)
        return whole

    def spell(self, name: str, arguments: dict[str, Any]) -> str:
        return json.dumps({name: arguments}, ensure_ascii=False)


@dataclass(frozen=True)
class Keywords(Body):
    """`port="Brest", days=2)`, after a head that ends with the opening parenthesis."""

    def read(self, cursor: Cursor, call: Candidate, syntax: CallSyntax) -> Step[bool]:
        if (yield from cursor.peek()) == "{":
            whole = yield from Arguments().read(cursor, call, syntax)
            return whole and (yield from cursor.skip(")"))
        found = yield from cursor.match(_KEYWORDS)
        if not (found or (yield from cursor.peek()) == END) or not call.open(call.name):
            return False
        call.write("{")
        comma = ""
        while found and "name" in found.slots:
            call.write(f"{comma}{quote(found.slots['name'])}:")
            yield from cursor.take()
            if not (yield from PYTHON.read(cursor, call.write)):
                return False
            comma, found = ",", (yield from cursor.match(_KEYWORDS))
        if found:
            call.write("}")
        return found is not None

    def spell(self, name: str, arguments: dict[str, Any]) -> str:
        def literal(value: Any) -> str:
            return quote(value) if isinstance(value, str) else repr(value)

        return ", ".join(f"{key}={literal(value)}" for key, value in arguments.items()) + ")"

    def frame(self, name: str) -> tuple[str, str]:
        return "", ")"


def _text(literal: str) -> str:
    """The string that a JSON literal stands for, without the lone surrogates that escapes can spell."""
    return str(json.loads(literal)).encode(errors="replace").decode()


def _object(literal: str | None) -> str | None:
    """Arguments that came as an object, as null, or as an object encoded once more in a string."""
    if literal in ("null", '""'):
        return "{}"
    if literal and literal[0] == '"':
        literal = as_json(_text(literal).strip())
    return literal if literal and literal[0] == "{" else None
