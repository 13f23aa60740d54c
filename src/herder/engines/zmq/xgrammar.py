"""The JSON schema keywords that xgrammar passes over in silence. vLLM's server screens for them too."""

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


def unenforced_keyword(constraint: Constraint) -> str | None:
    if constraint.kind not in ("json_schema", "structural_tag"):
        return None
    document = msgspec.json.decode(constraint.value)
    return next((keyword for schema in _schemas(document) for keyword in _unenforced(schema)), None)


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
    if (
        schema.get("type") == "string"
        and isinstance(kind := schema.get("format"), str)
        and kind not in FORMATS
    ):
        yield f"the format {kind[:40]!r}"
    if schema.keys() & {"pattern", "format"} and schema.keys() & {"minLength", "maxLength"}:
        yield "a length beside a pattern or format"
    if len(schema.keys() & {"properties", "patternProperties", "propertyNames"}) > 1:
        yield "patternProperties or propertyNames beside other properties"
    for keyword in "allOf", "patternProperties":
        if isinstance(parts := schema.get(keyword), list | dict) and len(parts) > 1:
            yield f"{keyword} with several entries"
