"""Picks a value out of a reply, and compares it with its golden."""

import difflib
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jsonschema
from referencing import Registry
from referencing.exceptions import Unresolvable

COMPARERS = ("exact", "numeric", "cosine", "schema")
PLACE = r"(\.?[^.\[\]]+|\[(\*|-?\d+)\])+"
_STEP = re.compile(r"\[(\*|-?\d+)\]|([^.\[\]]+)")


class Absent(Exception):
    """The reply has nothing at a check's place."""


@dataclass(frozen=True, kw_only=True)
class Check:
    place: str
    comparer: str = "exact"
    tolerance: float = 1e-3
    """The most that a number may differ, or that a cosine may fall short of 1."""
    schema: Any = None
    joined: bool = False
    """Makes one text of several, since a stream may be cut into chunks at any point."""

    @property
    def needs_golden(self) -> bool:
        return self.comparer != "schema"

    def pick(self, reply: Any) -> Any:
        found = list(_walk(reply, _STEP.findall(self.place)))
        if self.joined:
            found = [each for each in found if isinstance(each, str)]
        if not found:
            raise Absent
        if self.joined:
            return "".join(found)
        return found if "[*]" in self.place else found[0]

    def difference(self, golden: Any, value: Any) -> str | None:
        if self.comparer == "schema":
            return _schema_difference(self.schema, value)
        if self.comparer == "cosine":
            cosine = _cosine(golden, value)
            return (
                None if cosine >= 1 - self.tolerance else f"the cosine to the golden vector is {cosine:.6f}"
            )
        if _close(golden, value, self.tolerance if self.comparer == "numeric" else 0):
            return None
        return "\n".join(difflib.unified_diff(_lines(golden), _lines(value), "expected", "got", lineterm=""))


def schema_problem(schema: Any) -> str | None:
    if not isinstance(schema, dict) or not schema:
        return "must be a JSON schema that asks for something"
    try:
        jsonschema.Draft202012Validator.check_schema(schema)
    except jsonschema.SchemaError as error:
        return f"is no valid JSON schema: {error.message}"
    return None


def _walk(value: Any, steps: list[tuple[str, str]]) -> Iterator[Any]:
    if not steps:
        yield value
        return
    index, key = steps[0]
    if key:
        children = [value[key]] if isinstance(value, dict) and key in value else []
    elif not isinstance(value, list):
        children = []
    else:
        children = (
            value if index == "*" else [value[int(index)]] if -len(value) <= int(index) < len(value) else []
        )
    for child in children:
        yield from _walk(child, steps[1:])


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _close(golden: Any, value: Any, tolerance: float) -> bool:
    if _is_number(golden) and _is_number(value):
        return bool(abs(golden - value) <= tolerance)
    if isinstance(golden, list) and isinstance(value, list) and len(golden) == len(value):
        return all(_close(one, other, tolerance) for one, other in zip(golden, value, strict=True))
    if isinstance(golden, dict) and isinstance(value, dict) and golden.keys() == value.keys():
        return all(_close(golden[key], value[key], tolerance) for key in golden)
    return type(golden) is type(value) and bool(golden == value)


def _cosine(golden: Any, value: Any) -> float:
    """Not a number unless both are vectors of one length."""
    if not all(isinstance(each, list) and all(map(_is_number, each)) for each in (golden, value)):
        return math.nan
    norms = math.hypot(*golden) * math.hypot(*value)
    if len(golden) != len(value) or not norms:
        return math.nan
    return float(sum(one * other for one, other in zip(golden, value, strict=True)) / norms)


def _schema_difference(schema: Any, value: Any) -> str | None:
    """Text is read as JSON, unless the schema is for text."""
    if isinstance(value, str) and schema.get("type") != "string":
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return f"{value!r} is not JSON"
    # An empty registry, so that no `$ref` is fetched.
    validator = jsonschema.Draft202012Validator(schema, registry=Registry())
    try:
        errors = [f"{error.json_path}: {error.message}" for error in validator.iter_errors(value)]
    except Unresolvable as error:
        return f"the schema refers to {error.ref}, which is not in it"
    return "\n".join(errors) or None


def _lines(value: Any) -> list[str]:
    return (
        json.dumps(value, indent=1, ensure_ascii=False, sort_keys=True).replace("\\n", "\\n\n").splitlines()
    )
