"""Calls whose arguments are raw text between tags."""

import json
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from herder.formats.parsing.cursor import Cursor, Step, Write
from herder.formats.parsing.json_bodies import Arguments
from herder.formats.parsing.literals import MAX_DEPTH, quote
from herder.formats.parsing.patterns import END, Found, Patterns, fill
from herder.formats.parsing.syntax import Body, CallSyntax, Candidate
from herder.formats.parsing.values import NOT_STRING, STRING, Schema, Value

_TAIL, _JSON = 1, 2
_CDATA_OPEN, _CDATA_CLOSE = "<![CDATA[", "]]>"


@dataclass(frozen=True)
class Tagged(Body):
    """`<parameter=port>Brest</parameter>`, once for each argument.

    Nothing is escaped, so a value may hold these very tags. It ends only where its closing tag is followed
    by another parameter or by the end of the call. The last closing tag may be missing.
    """

    open: str
    close: str
    padded: bool = False
    """Whether the template puts a newline on each side of a value."""
    string_type: str = "string"
    """What `{type}` says of raw text."""
    cdata: bool = False
    """Whether a string may stand in an XML CDATA section."""

    def read(self, cursor: Cursor, call: Candidate, syntax: CallSyntax) -> Step[bool]:
        starts, plain_ends, cdata_ends = _delimiters(self, syntax)
        found = yield from cursor.look(starts)
        if found and found.alternative == _JSON:
            return (yield from Arguments().read(cursor, call, syntax))
        if not found or not call.open(call.name):
            return False
        schema = call.schema()
        call.write("{")
        comma = ""
        while found and "key" in found.slots:
            cursor.at += len(found.text)
            key = found.slots["key"].strip()
            call.write(f"{comma}{quote(key)}:")
            if self.padded:
                yield from cursor.skip("\n")
            types, ends = self._types(found, schema.member(key)), plain_ends
            if self.cdata and (yield from cursor.skip(_CDATA_OPEN)):
                types, ends = types & STRING or types, cdata_ends
            value = Value(types, call.write, self.padded)
            if not (end := (yield from cursor.scan(ends, value.write))):
                value.cut_off()
                return False
            value.close()
            cursor.at += len(end.text)
            comma, found = ",", (yield from cursor.look(starts))
        whole = found is not None and found.alternative == _TAIL
        if whole:
            call.write("}")
        return whole

    def spell(self, name: str, arguments: dict[str, Any]) -> str:
        pad = "\n" if self.padded else ""
        spelled = []
        for key, value in arguments.items():
            raw = isinstance(value, str)
            opening = fill(self.open, key=key, type=self.string_type if raw else "false")
            text = value if raw else json.dumps(value, ensure_ascii=False)
            if raw and self.cdata and any(character in text for character in "<&\n"):
                text = _CDATA_OPEN + text + _CDATA_CLOSE
            spelled.append(opening + pad + text + pad + self.close)
        return "".join(spelled)

    def _types(self, found: Found, schema: Schema) -> frozenset[str]:
        if "type" not in found.slots:
            return schema.types()
        return STRING if found.slots["type"] == self.string_type else NOT_STRING


@cache
def _delimiters(body: Tagged, syntax: CallSyntax) -> tuple[Patterns, Patterns, Patterns]:
    """What may stand in place of a parameter, what ends a value, and what ends one in a CDATA section."""
    tail = syntax.tail.strip()
    sequels = [text for text in (syntax.close, syntax.head, syntax.open, "{end}") if text]
    call_ends = [f"{tail} {sequel}" for sequel in sequels] if syntax.close else [tail]
    closed = [f"{body.close.strip()}{{here}} {text}" for text in (body.open, *call_ends)]
    starts = Patterns(body.open, "{here}" + tail, "{here}{", "{here}{end}")
    ends = Patterns(*closed, *("{here}" + text for text in call_ends))
    return starts, ends, Patterns(*(_CDATA_CLOSE + text for text in closed))


@dataclass(frozen=True)
class Elements(Body):
    """`<port>Brest</port>`, with `marker` before each tag. Elements nest to make lists and objects."""

    marker: str

    @cached_property
    def _tags(self) -> Patterns:
        return Patterns(f"{{here}}{self.marker}</", f"{self.marker}<{{key}}>")

    @cached_property
    def _closing_tag(self) -> Patterns:
        return Patterns(f"{self.marker}</{{key}}>")

    def read(self, cursor: Cursor, call: Candidate, syntax: CallSyntax) -> Step[bool]:
        yield from cursor.take()
        if (yield from cursor.peek()) == "{":
            return (yield from Arguments().read(cursor, call, syntax))
        starts = (yield from cursor.look(self._tags)) or (yield from cursor.peek()) == END
        if not starts or not call.open(call.name):
            return False
        return (yield from self._children(cursor, call.write, call.schema(), is_list=False, depth=0))

    def spell(self, name: str, arguments: dict[str, Any]) -> str:
        return self._spell(arguments)

    def _spell(self, value: Any) -> str:
        if not isinstance(value, dict | list):
            return value if isinstance(value, str) else json.dumps(value)
        members = value.items() if isinstance(value, dict) else (("item", item) for item in value)
        return "".join(
            f"{self.marker}<{key}>{self._spell(item)}{self.marker}</{key}>" for key, item in members
        )

    def _children(
        self, cursor: Cursor, write: Write, schema: Schema, is_list: bool, depth: int
    ) -> Step[bool]:
        write("[" if is_list else "{")
        comma = ""
        while (tag := (yield from cursor.match(self._tags))) and "key" in tag.slots:
            key = tag.slots["key"]
            write(comma if is_list else f"{comma}{quote(key)}:")
            inner = schema.item() if is_list else schema.member(key)
            if depth == MAX_DEPTH or not (yield from self._content(cursor, write, inner, depth + 1)):
                return False
            yield from cursor.match(self._closing_tag)
            comma = ","
        if tag:
            write("]" if is_list else "}")
        return tag is not None

    def _content(self, cursor: Cursor, write: Write, schema: Schema, depth: int) -> Step[bool]:
        types = schema.types()
        tag = yield from cursor.look(self._tags)
        if tag and ("key" in tag.slots or ("string" not in types and types & {"array", "object"})):
            is_list = "array" in types and ("object" not in types or tag.slots.get("key") == "item")
            return (yield from self._children(cursor, write, schema, is_list, depth))
        value = Value(types, write)
        if not (yield from cursor.scan(self._closing_tag, value.write)):
            value.cut_off()
            return False
        value.close()
        return True
