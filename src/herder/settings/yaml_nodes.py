"""Reads YAML key by key, with errors that give the line and never a value, which may be a secret."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

import msgspec
import yaml

from herder.core.errors import SetupError
from herder.settings.config_file import compose_yaml, read_text
from herder.settings.values import did_you_mean, quoted, to_bool

T = TypeVar("T")


class Node:
    """A scalar stays text until its meaning is known, so the token `0123` keeps its spelling."""

    def __init__(self, node: Any, file: str, name: str = "the file", line: int = 1) -> None:
        self._node = None if node is None or node.tag.endswith(":null") else node
        self._file = file
        self._name = name
        self._line = line if node is None else node.start_mark.line + 1
        self.written = node is not None
        """Even if as null."""

    def __bool__(self) -> bool:
        return self._node is not None

    def error(self, problem: str) -> SetupError:
        return SetupError(f"{self._origin} {problem}")

    def entries(self, spelling: Callable[[str], str] = str) -> dict[str, "Node"]:
        if not self:
            return {}
        if not isinstance(self._node, yaml.MappingNode):
            raise self.error("must hold `key: value` lines")
        seen = set()
        for key, _ in self._node.value:
            if (name := spelling(self._child(key, "a key").text())) in seen and name != "<<":
                raise self._child(key, quoted(name)).error("is given twice")
            seen.add(name)
        # Flattening works in place, and an anchored mapping may be read again.
        flat = yaml.MappingNode(self._node.tag, list(self._node.value), self._node.start_mark)
        try:
            yaml.SafeLoader("").flatten_mapping(flat)
        except yaml.YAMLError:
            raise self.error("can merge only mappings") from None
        return {key.value.strip(): self._child(value, key.value.strip()) for key, value in flat.value}

    def keys(self, *known: str) -> dict[str, "Node"]:
        """Every known key, given or not."""
        found = {key: Node(None, self._file, key, self._line) for key in known}
        for key, value in self.entries(_fold).items():
            if (folded := _fold(key)) not in found:
                raise value.error(f"is not a key of {self._name}{did_you_mean(folded, known)}")
            found[folded] = value
        return found

    def items(self) -> Iterator["Node"]:
        if self and not isinstance(self._node, yaml.SequenceNode):
            raise self.error("must be a list")
        for item in self._node.value if self._node else ():
            if child := self._child(item, f"an entry of {self._name}"):
                yield child

    def verbatim(self) -> str:
        if self and not isinstance(self._node, yaml.ScalarNode):
            raise self.error("must be one value")
        if self._node and self._node.tag.startswith("!"):
            raise self.error("starts with !, so it needs quotes")
        return str(self._node.value) if self._node else ""

    def text(self) -> str:
        if not (text := self.verbatim().strip()):
            raise self.error("is empty" if self.written else "is missing")
        return text

    def optional_text(self) -> str | None:
        return self.verbatim().strip() or None

    def texts(self) -> dict[str, str]:
        return {key: value.verbatim() for key, value in self.entries().items()}

    def flag(self, default: bool = False) -> bool:
        return to_bool(self.text(), self._origin) if self else default

    def number(self, default: float, least: int = 0) -> float:
        try:
            number = float(self.text()) if self else default
        except ValueError:
            number = math.nan
        if not least <= number < math.inf:
            raise self.error(f"must be a number of at least {least}")
        return number

    def choice(self, among: Mapping[str, T]) -> T:
        return among[self.word(among)]

    def word(self, among: Collection[str]) -> str:
        if (word := _fold(self.text())) not in among:
            raise self.error(f"must be one of {', '.join(among)}{did_you_mean(word, among)}")
        return word

    def is_scalar(self) -> bool:
        return isinstance(self._node, yaml.ScalarNode)

    def is_mapping(self) -> bool:
        return isinstance(self._node, yaml.MappingNode)

    def json(self) -> Any:
        try:
            value = yaml.SafeLoader("").construct_document(self._node) if self else None
            return msgspec.json.decode(msgspec.json.encode(value))
        except (yaml.YAMLError, TypeError, ValueError, RecursionError):
            raise self.error("must be a value that JSON can hold") from None

    @property
    def _origin(self) -> str:
        return f"{self._file}: line {self._line}: {self._name}"

    def _child(self, node: Any, name: str) -> "Node":
        return Node(node, self._file, name)


def read_yaml(path: str) -> Node:
    text = read_text(path)
    try:
        return Node(compose_yaml(text), path)
    except (ValueError, RecursionError) as error:
        unseen = "; it holds a no-break space, which is not a space here" if "\xa0" in text else ""
        raise SetupError(f"{path} is not valid YAML: {error}{unseen}") from None


def _fold(word: str) -> str:
    return word.lower().replace("-", "_").replace(" ", "_")
