"""The constraints that xgrammar would half enforce, or choke on. vLLM's server screens for them too."""

from collections.abc import Iterator
from typing import Any

import msgspec

from herder.core.request import Constraint

IGNORED = ("multipleOf", "uniqueItems", "contains", "minContains", "maxContains")
FORMATS = frozenset(
    """email date time date-time duration ipv4 ipv6 hostname uuid uri uri-reference uri-template json-pointer
    relative-json-pointer""".split()  # noqa: SIM905
)
DATA = ("const", "enum", "default", "examples")
NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
MAX_LEVELS = {"json_schema": 64, "structural_tag": 80}
"""Compiling time grows steeply with depth, and all requests share the engine's few compiling threads."""


def unenforceable(constraint: Constraint) -> str | None:
    if constraint.kind == "regex" and "\0" in constraint.value:
        return "a regex with a NUL character"
    if constraint.kind == "grammar" and not constraint.value.strip():
        return "an empty grammar"
    if not (levels := MAX_LEVELS.get(constraint.kind)):
        return None
    document = msgspec.json.decode(constraint.value)
    if _is_deeper(document, levels):
        return f"a JSON schema nested more than {levels} levels deep"
    keywords = (keyword for schema in _schemas(document) for keyword in _unenforced(schema))
    return next((f"{keyword} in a JSON schema" for keyword in keywords), None)


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return not levels or any(_is_deeper(child, levels - 1) for child in children)


def _schemas(document: Any) -> Iterator[dict[str, Any]]:
    pending = [document]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            yield value
            for key, child in value.items():
                if key in NAMED_SCHEMAS and isinstance(child, dict):
                    pending += child.values()
                elif key not in DATA:
                    pending.append(child)


def _unenforced(schema: dict[str, Any]) -> Iterator[str]:
    yield from (keyword for keyword in IGNORED if schema.get(keyword) not in (None, False))
    types = given if isinstance(given := schema.get("type"), list) else [given]
    if "string" in types and isinstance(kind := schema.get("format"), str) and kind not in FORMATS:
        yield f"the format {kind[:40]!r}"
    if schema.keys() & {"pattern", "format"} and schema.keys() & {"minLength", "maxLength"}:
        yield "a length beside a pattern or format"
    if len(schema.keys() & {"properties", "patternProperties", "propertyNames"}) > 1:
        yield "patternProperties or propertyNames beside other properties"
    if "propertyNames" in schema and schema.get("unevaluatedProperties", True) is not True:
        yield "propertyNames beside unevaluatedProperties"
    for keyword in "allOf", "patternProperties":
        if isinstance(parts := schema.get(keyword), list | dict) and len(parts) > 1:
            yield f"{keyword} with several entries"
