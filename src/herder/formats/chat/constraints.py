"""Turns a request's tool choice and strict schemas into a constraint that engines can follow."""

import enum
from typing import Any

import msgspec

from herder.core.errors import InvalidRequest, Unsupported
from herder.core.request import Constraint, Request, Tool
from herder.formats.chat.probes import text_of
from herder.formats.parsing.syntax import CallSyntax

_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_NAME_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")


class Form(enum.StrEnum):
    """What a reply is made of."""

    TEXT = enum.auto()
    NATIVE = enum.auto()
    """Text, and calls in the model's own syntax."""
    ARGUMENTS = enum.auto()
    """The arguments of the one tool that must be called."""
    CALLS = enum.auto()
    """Calls as JSON, or else the JSON answer that the request asks for."""


def callable_tools(request: Request) -> list[Tool]:
    choice = request.tool_choice
    if choice.mode == "none":
        return []
    return [tool for tool in request.tools if choice.names is None or tool.name in choice.names]


def form_of(request: Request) -> Form:
    choice, constraint = request.tool_choice, request.constraint
    if not (request.tools and callable_tools(request)):
        return Form.TEXT
    if choice.mode == "required":
        return Form.ARGUMENTS if choice.names is not None and len(choice.names) == 1 else Form.CALLS
    return Form.NATIVE if constraint is None or constraint.kind == "structural_tag" else Form.CALLS


def constraint_for(request: Request, syntax: CallSyntax | None) -> Constraint | None:
    """`syntax` is the model's own, if an engine can be told to watch for it."""
    choice = request.tool_choice
    if not (request.tools or choice.names or choice.mode == "required"):
        return request.constraint
    tools, form = callable_tools(request), form_of(request)
    if unknown := set(choice.names or ()) - {tool.name for tool in request.tools}:
        raise InvalidRequest(
            f"tool_choice names {min(unknown)!r}, which is not in tools.", param="tool_choice"
        )
    if choice.mode == "required" and not tools:
        raise InvalidRequest(
            "tool_choice requires a call, but there is no tool to call.", param="tool_choice"
        )
    if form is Form.TEXT or (form is Form.NATIVE and not any(map(_is_strict, tools))):
        return request.constraint
    try:
        if form is Form.NATIVE:
            return Constraint("structural_tag", _text(_structural_tag(request, tools, syntax)))
        schema = _parameters(tools[0]) if form is Form.ARGUMENTS else _calls_schema(request, tools)
        return Constraint("json_schema", _text(schema))
    except (RecursionError, msgspec.DecodeError) as error:
        raise InvalidRequest(f"A schema of this request cannot be used: {error}", param="tools") from None


def check_prefill(request: Request, constraint: Constraint) -> None:
    """An engine applies a constraint from the first new token, so a value that is begun would begin again."""
    if not (request.templating.continue_final_message and constraint.kind.startswith("json")):
        return
    said = text_of(request.messages[-1])
    if said.count("{") > said.count("}") or said.count("[") > said.count("]"):
        raise InvalidRequest(
            "The final message begins a JSON value, which a JSON format or a forced tool call would begin "
            "again. Leave out one or the other.",
            param="messages",
        )


def _calls_schema(request: Request, tools: list[Tool]) -> dict[str, Any]:
    schemas = {f"tool{number}": _parameters(tool) for number, tool in enumerate(tools)}
    envelopes = [
        {
            "type": "object",
            "properties": {"name": {"enum": [tool.name]}, "arguments": {"$ref": f"#/$defs/{key}"}},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for key, tool in zip(schemas, tools, strict=True)
    ]
    root: dict[str, Any] = {"anyOf": envelopes}
    if request.tool_choice.parallel:
        root = {"type": "array", "items": root, "minItems": 1}
    if request.tool_choice.mode == "auto" and (answer := request.constraint):
        if answer.kind not in ("json_schema", "json_object"):
            raise Unsupported(
                f"A {answer.kind} constraint would stop the model from calling tools. "
                "Use a JSON schema, or set tool_choice to 'none'.",
                param="tool_choice",
            )
        schemas["answer"] = msgspec.json.decode(answer.value or '{"type":"object"}')
        root = {"anyOf": [root, {"$ref": "#/$defs/answer"}]}
    return {**root, "$defs": {key: _moved(schema, f"#/$defs/{key}") for key, schema in schemas.items()}}


def _structural_tag(request: Request, tools: list[Tool], syntax: CallSyntax | None) -> dict[str, Any]:
    """Leaves the model free until it starts a call, and then holds the arguments to their schema."""
    if syntax is None or request.constraint:
        cause = "beside a structural tag" if request.constraint else "for this model"
        raise Unsupported(
            f"A strict tool cannot be enforced {cause} unless tool_choice requires a call.", param="tools"
        )
    marker = syntax.marker
    structures = [
        {"begin": begin, "schema": _parameters(tool) if _is_strict(tool) else {"type": "object"}, "end": end}
        for tool in tools
        if marker or _is_strict(tool)
        for begin, end in syntax.frames(tool.name)
    ]
    triggers = [marker] if marker else [structure["begin"] for structure in structures]
    return {"type": "structural_tag", "structures": structures, "triggers": triggers}


def _is_strict(tool: Tool) -> bool:
    return tool.definition.get("strict") is True


def _parameters(tool: Tool) -> dict[str, Any]:
    return {"type": "object", **(tool.parameters or {"properties": {}, "additionalProperties": False})}


def _moved(schema: Any, place: str) -> Any:
    """The schema as it must read at `place` inside another, where its references start from a new root."""
    if isinstance(schema, list):
        return [_moved(each, place) for each in schema]
    if not isinstance(schema, dict):
        return schema
    moved: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword == "$ref" and isinstance(value, str) and value.partition("/")[0] == "#":
            moved[keyword] = place + value[1:]
        elif keyword in _NAME_KEYWORDS and isinstance(value, dict):
            moved[keyword] = {name: _moved(each, place) for name, each in value.items()}
        elif keyword not in ("$id", "$schema"):
            moved[keyword] = value if keyword in _DATA_KEYWORDS else _moved(value, place)
    return moved


def _text(value: object) -> str:
    return msgspec.json.encode(value).decode()
