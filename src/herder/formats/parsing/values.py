"""Gives the raw text of a tagged parameter the type that the tool's schema asks for."""

from typing import Any

import msgspec

from herder.formats.parsing.cursor import Cursor, Step, Write, read_whole
from herder.formats.parsing.literals import PYTHON, escape, quote
from herder.formats.parsing.patterns import END

ANY = frozenset({"string", "number", "boolean", "null", "object", "array"})
STRING = frozenset({"string"})
NOT_STRING = ANY - STRING

_LONGEST_SCALAR = 64
_BY_FIRST_CHARACTER = {
    '"': "string",
    "{": "object",
    "[": "array",
    "t": "boolean",
    "f": "boolean",
    "n": "null",
}
_ALIASES = {
    "str": "string",
    "integer": "number",
    "int": "number",
    "float": "number",
    "bool": "boolean",
    "dict": "object",
    "list": "array",
}


class Schema:
    """One place in a JSON schema. Callers send all sorts, so whatever makes no sense allows any type."""

    __slots__ = ("_branches", "_root")

    def __init__(self, root: Any, nodes: list[Any] | None = None) -> None:
        self._root = root
        self._branches = self._unfold([root] if nodes is None else nodes)

    def member(self, key: str) -> "Schema":
        named = [_get(branch.get("properties"), key) for branch in self._branches]
        others = [branch.get("additionalProperties") for branch in self._branches]
        return Schema(self._root, named if any(node is not None for node in named) else others)

    def item(self) -> "Schema":
        return Schema(self._root, [branch.get("items") for branch in self._branches])

    def types(self) -> frozenset[str]:
        names: list[Any] = []
        for branch in self._branches:
            declared = branch.get("type")
            values = [branch["const"]] if "const" in branch else branch.get("enum")
            if declared:
                names += declared if isinstance(declared, list) else [declared]
            elif isinstance(values, list):
                names += ["null" if value is None else type(value).__name__ for value in values]
            if branch.get("nullable") is True:
                names.append("null")
        lowered = (str(name).lower() for name in names)
        return ANY & {_ALIASES.get(name, name) for name in lowered} or ANY

    def _unfold(self, nodes: list[Any]) -> list[dict[str, Any]]:
        branches: dict[int, dict[str, Any]] = {}
        while nodes:
            node = nodes.pop()
            if not isinstance(node, dict) or id(node) in branches:
                continue
            branches[id(node)] = node
            for keyword in ("anyOf", "oneOf", "allOf"):
                if isinstance(node.get(keyword), list):
                    nodes += node[keyword]
            if isinstance(reference := node.get("$ref"), str):
                target = self._root
                for step in reference.split("/")[1:]:
                    target = _get(target, step)
                nodes.append(target)
        return list(branches.values())


class Value:
    """Streams a string. Anything else is held until it is whole, since only then is its type known."""

    __slots__ = ("_held", "_newline", "_padded", "_size", "_streaming", "_types", "_write")

    def __init__(self, types: frozenset[str], write: Write, padded: bool = False) -> None:
        self._types = types
        self._write = write
        self._padded = padded
        self._newline = ""
        self._held: list[str] = []
        self._size = 0
        self._streaming = False
        if types == STRING:
            self._stream()

    def write(self, text: str) -> None:
        if self._padded:
            text = self._newline + text
            self._newline = "\n" if text[-1] == "\n" else ""
            text = text.removesuffix("\n")
        if self._streaming:
            self._write(escape(text))
            return
        self._held.append(text)
        before, self._size = self._size, self._size + len(text)
        if before <= _LONGEST_SCALAR < self._size and "string" in self._types:
            first = "".join(self._held)[:_LONGEST_SCALAR].lstrip()[:1]
            if _BY_FIRST_CHARACTER.get(first) not in self._types & {"object", "array"}:
                self._stream()

    def close(self) -> None:
        self._write('"' if self._streaming else typed("".join(self._held), self._types))

    def cut_off(self) -> None:
        if not self._streaming:
            self._stream()

    def _stream(self) -> None:
        self._streaming = True
        self._write('"' + escape("".join(self._held)))


def typed(text: str, types: frozenset[str]) -> str:
    """`text` as JSON. What cannot be read as one of `types` stays a string."""
    literal = None if types == STRING else as_json(text.strip())
    if literal is None:
        return quote(text)
    kind = _BY_FIRST_CHARACTER.get(literal[0], "number")
    return literal if "string" not in types or kind in types - STRING else quote(text)


def as_json(text: str) -> str | None:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return None if text.startswith("(") else read_whole(text, _python_literal)
    return text


def _python_literal(cursor: Cursor) -> Step[str | None]:
    pieces: list[str] = []
    whole = (yield from PYTHON.read(cursor, pieces.append)) and (yield from cursor.peek()) == END
    return "".join(pieces) if whole else None


def _get(node: Any, key: str) -> Any:
    return node.get(key) if isinstance(node, dict) else None
