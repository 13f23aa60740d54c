"""Reads a JSON object key by key, with errors that name the parameter."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar, overload

import msgspec

from herder.api.json_body import decode_request
from herder.api.limits import MAX_DEPTH, MAX_INT32
from herder.core.errors import InvalidRequest
from herder.core.request import Request

T = TypeVar("T")

_OBJECT = msgspec.json.Decoder(dict[str, Any])
_MAX_RELAY_ONLY = 16
_TYPE_NAMES: Mapping[type, str] = {
    str: "a string",
    bool: "a boolean",
    int: "an integer",
    float: "a number",
    list: "an array",
    dict: "an object",
    type(None): "null",
}


def invalid(param: str, problem: str, code: str = "invalid_value") -> InvalidRequest:
    return InvalidRequest(f"Invalid '{param}': {problem}.", code=code, param=param)


def wrong_type(param: str, expected: str, value: object) -> InvalidRequest:
    return invalid(param, f"expected {expected}, but got {_TYPE_NAMES[type(value)]}", "invalid_type")


def quoted(text: str) -> str:
    """The caller's text, short enough for a message."""
    return repr(text if len(text) <= 64 else text[:64] + "...")


def check_length(param: str, items: Collection[object], most: float = math.inf) -> None:
    if not items:
        raise invalid(param, "expected at least one item, but got none", "empty_array")
    if len(items) > most:
        raise invalid(param, f"expected at most {most} items, but got {len(items)}", "array_above_max_length")


def check_depth(param: str, value: object) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [item for item in level if type(item) is dict or type(item) is list]
        if not level:
            return
        level = [item for parent in level for item in _children(parent)]
    raise invalid(param, f"nested more than {MAX_DEPTH} levels deep")


def _children(parent: Any) -> Any:
    return parent.values() if type(parent) is dict else parent


def as_integer(param: str, value: object, least: int, most: int) -> int:
    if type(value) is float and value.is_integer():
        value = int(value)
    if type(value) is not int:
        raise wrong_type(param, "an integer", value)
    if not least <= value <= most:
        raise _out_of_range(param, "integer", value, least, most)
    return value


def as_number(param: str, value: object, least: float, most: float) -> float:
    if type(value) is not float and type(value) is not int:
        raise wrong_type(param, "a number", value)
    if not least <= value <= most:
        raise _out_of_range(param, "decimal", value, least, most)
    return float(value)


def _out_of_range(param: str, kind: str, value: float, least: float, most: float) -> InvalidRequest:
    got = f"{value!s:.32}"
    if value < least:
        return invalid(param, f"expected at least {least}, but got {got}", f"{kind}_below_min_value")
    return invalid(param, f"expected at most {most}, but got {got}", f"{kind}_above_max_value")


class Leftovers:
    """What a body holds that has no place in a `Request`."""

    __slots__ = ("relay_only", "unknown")

    def __init__(self) -> None:
        self.relay_only: tuple[str, ...] = ()
        self.unknown = 0

    def noted_in(self, request: Request) -> Request:
        request.relay_only, request.unknown_fields = self.relay_only, self.unknown
        return request


class Fields:
    """Each read takes its key out, so `close` sees what nobody read. A null is an absent key."""

    __slots__ = ("_path", "leftovers", "values")

    def __init__(self, values: dict[str, Any], path: str, leftovers: Leftovers) -> None:
        self.values = values
        self.leftovers = leftovers
        self._path = path

    @classmethod
    def of_body(cls, body: bytes) -> "Fields":
        return cls(decode_request(body, _OBJECT), "", Leftovers())

    def param(self, key: str) -> str:
        return self._path + key

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def take(self, key: str) -> Any:
        return self.values.pop(key, None)

    def optional(self, key: str, kind: type[T]) -> T | None:
        value = self.values.pop(key, None)
        if value is None or type(value) is kind:
            return value
        raise wrong_type(self._path + key, _TYPE_NAMES[kind], value)

    def required(self, key: str, kind: type[T]) -> T:
        value = self.optional(key, kind)
        if value is None:
            raise self.missing(key)
        return value

    def missing(self, key: str) -> InvalidRequest:
        param = self._path + key
        return InvalidRequest(
            f"Missing required parameter: '{param}'.", code="missing_required_parameter", param=param
        )

    def model(self) -> str | None:
        return (self.optional("model", str) or "").strip() or None

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.optional(key, bool) if key in self.values else None
        return default if value is None else value

    @overload
    def integer(self, key: str, least: int, most: int = ..., *, default: int) -> int: ...

    @overload
    def integer(self, key: str, least: int, most: int = ..., *, default: None = None) -> int | None: ...

    def integer(
        self, key: str, least: int, most: int = MAX_INT32, *, default: int | None = None
    ) -> int | None:
        value = self.values.pop(key, None)
        return default if value is None else as_integer(self._path + key, value, least, most)

    def number(self, key: str, least: float, most: float) -> float | None:
        value = self.values.pop(key, None)
        return None if value is None else as_number(self._path + key, value, least, most)

    def word(self, key: str, among: Collection[str] = ()) -> str | None:
        """A keyword, in any letter case."""
        text = self.optional(key, str)
        if text is None:
            return None
        word = text.strip().lower()
        if among and word not in among:
            expected = ", ".join(map(repr, among))
            raise invalid(self._path + key, f"expected one of {expected}, but got {quoted(text)}")
        return word

    def free_form(self, key: str) -> dict[str, Any] | None:
        """An object that is passed on whole."""
        value = self.optional(key, dict)
        if value:
            check_depth(self._path + key, value)
        return value

    def child(self, key: str) -> "Fields | None":
        values = self.optional(key, dict)
        return None if values is None else Fields(values, f"{self._path}{key}.", self.leftovers)

    def required_child(self, key: str) -> "Fields":
        return Fields(self.required(key, dict), f"{self._path}{key}.", self.leftovers)

    def item(self, key: str, index: int, value: object) -> "Fields":
        """The object at `index` of the array that was read from `key`."""
        param = f"{self._path}{key}[{index}]"
        if type(value) is not dict:
            raise wrong_type(param, "an object", value)
        return Fields(value, param + ".", self.leftovers)

    def children(self, key: str) -> Iterator["Fields"]:
        for index, value in enumerate(self.optional(key, list) or ()):
            yield self.item(key, index, value)

    def relay_only(self, key: str) -> None:
        if len(self.leftovers.relay_only) < _MAX_RELAY_ONLY:
            self.leftovers.relay_only += (self._path + key,)

    def close(self, hints: Collection[str] = (), relay_only: Mapping[str, object] = {}) -> None:
        """Sorts the unread keys. `relay_only` gives each parameter's neutral value; empty ones are too."""
        for key, value in self.values.items():
            if value is None or key in hints:
                continue
            if key not in relay_only:
                self.leftovers.unknown += 1
            elif value not in (relay_only[key], "", [], {}):
                self.relay_only(key)
