"""Structured output, in the spellings of OpenAI, vLLM and SGLang."""

from collections.abc import Iterator, Mapping

import msgspec
from msgspec.structs import replace

from herder.api.fields import Fields, check_depth, check_length, invalid, wrong_type
from herder.core.request import Constraint, ConstraintKind

_TOP_LEVEL: Mapping[str, ConstraintKind] = {
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json_schema",
    "regex": "regex",
    "ebnf": "grammar",
    "structural_tag": "structural_tag",
}
_STRUCTURED_OUTPUTS: Mapping[str, ConstraintKind] = {
    "json": "json_schema",
    "regex": "regex",
    "choice": "choice",
    "grammar": "grammar",
    "structural_tag": "structural_tag",
}
_STRUCTURED_OPTIONS = {
    "disable_any_whitespace": False,
    "disable_additional_properties": False,
    "whitespace_pattern": None,
}
_SCHEMA_HINTS = ("name", "description", "strict")
_JSON_OBJECT = Constraint("json_object")

_Found = Iterator[tuple[str, Constraint]]


def read_constraint(fields: Fields, *own: tuple[str, Constraint]) -> Constraint | None:
    """`own` is what the dialect's own parameter asks for, with that parameter's name."""
    found = [*own, *_response_format(fields), *_structured_outputs(fields), *_spelled(fields, _TOP_LEVEL)]
    if not found:
        return None
    first_param, constraint = found[0]
    for param, other in found[1:]:
        # Clients often ask for JSON in OpenAI's way and give its schema in an engine's.
        if constraint == _JSON_OBJECT and other.kind == "json_schema":
            first_param, constraint = param, other
        elif (other.kind, other.value) != (constraint.kind, constraint.value):
            raise invalid(param, f"the output is already constrained by '{first_param}'")
    return constraint


def read_schema(fields: Fields, key: str) -> Constraint:
    if not fields.has(key):
        raise fields.missing(key)
    return _constraint("json_schema", fields.param(key), fields.take(key))


def described(schema: Constraint, spec: Fields) -> Constraint:
    name, description = spec.optional("name", str), spec.optional("description", str)
    return replace(schema, name=name or schema.name, description=description)


def _response_format(fields: Fields) -> _Found:
    wanted = fields.child("response_format")
    if wanted is None:
        return
    param = fields.param("response_format")
    kind = wanted.word("type", ("text", "json_object", "json_schema", "structural_tag"))
    if kind is None:
        raise wanted.missing("type")
    if kind == "structural_tag":
        yield param, Constraint("structural_tag", _json_text(param, {"type": kind, **wanted.values}))
        return
    if kind == "json_schema" and not wanted.has("json_schema") and not wanted.has("schema"):
        raise wanted.missing("json_schema")
    if kind != "text":
        yield param, _schema_in(wanted) or _JSON_OBJECT
    wanted.close()


def _schema_in(wanted: Fields) -> Constraint | None:
    """OpenAI wraps the schema, and other services take it beside the type."""
    if spec := wanted.child("json_schema"):
        found = described(read_schema(spec, "schema"), spec) if spec.has("schema") else None
        if not found and any(spec.has(key) for key in spec.values if key not in _SCHEMA_HINTS):
            raise spec.missing("schema")  # It is the schema itself, or holds it under another name.
        spec.close(_SCHEMA_HINTS)
        if found:
            return found
    return read_schema(wanted, "schema") if wanted.has("schema") else None


def _structured_outputs(fields: Fields) -> _Found:
    wanted = fields.child("structured_outputs")
    if wanted is None:
        return
    if wanted.flag("json_object"):
        yield wanted.param("json_object"), _JSON_OBJECT
    yield from _spelled(wanted, _STRUCTURED_OUTPUTS)
    wanted.close(relay_only=_STRUCTURED_OPTIONS)


def _spelled(fields: Fields, kinds: Mapping[str, ConstraintKind]) -> _Found:
    for key, kind in kinds.items():
        if key in fields.values and (value := fields.take(key)) not in (None, ""):
            yield fields.param(key), _constraint(kind, fields.param(key), value)


def _constraint(kind: ConstraintKind, param: str, value: object) -> Constraint:
    if kind in ("json_schema", "structural_tag"):
        return Constraint(kind, _json_text(param, value))
    if kind == "choice":
        if type(value) is not list or any(type(choice) is not str for choice in value):
            raise invalid(param, "expected an array of strings", "invalid_type")
        check_length(param, value)
        return Constraint(kind, msgspec.json.encode(value).decode())
    if type(value) is not str:
        raise wrong_type(param, "a string", value)
    return Constraint(kind, value)


def _json_text(param: str, value: object) -> str:
    """Of an object, given as such or as JSON text."""
    if type(value) is str:
        try:
            value = msgspec.json.decode(value)
        except (msgspec.DecodeError, RecursionError) as error:
            raise invalid(param, f"the string is not valid JSON: {error}") from None
    if type(value) is not dict:
        raise wrong_type(param, "an object", value)
    check_depth(param, value)
    return msgspec.json.encode(value).decode()
