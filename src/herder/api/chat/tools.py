"""The tools of a chat request, and the choice among them."""

from typing import Literal

from herder.api.fields import Fields, check_depth, invalid, quoted, wrong_type
from herder.core.request import Tool, ToolChoice

_Mode = Literal["auto", "none", "required"]
_MODES: dict[str, _Mode] = {"auto": "auto", "none": "none", "required": "required"}
_KEYS = frozenset({"tools", "functions", "tool_choice", "function_call", "parallel_tool_calls"})
_NO_CHOICE = ToolChoice()


def read_tools(fields: Fields) -> tuple[list[Tool], ToolChoice, bool]:
    """The tools, the choice, and whether they came as the legacy `functions`."""
    if _KEYS.isdisjoint(fields.values):
        return [], _NO_CHOICE, False
    declared = bool(fields.values.get("tools"))
    tools = []
    for item in fields.children("tools"):
        if item.word("type") in ("function", None):
            tools.append(_read_function(item.required_child("function")))
            item.close(hints=("cache_control",), relay_only={"defer_loading": False})
        else:
            item.relay_only("type")
    functions = [_read_function(item) for item in fields.children("functions")]
    legacy = bool(functions) and not declared
    tools += functions

    key = "tool_choice" if fields.has("tool_choice") else "function_call"
    mode, names = _read_choice(fields, key)
    if mode == "required" and not (declared or tools):
        raise invalid(key, "a tool call is required, but the request has no tools")
    if names:
        known = {tool.name for tool in tools}
        for name in names:
            if name not in known:
                raise invalid(key, f"the request has no function named {quoted(name)}")
    parallel = fields.flag("parallel_tool_calls", True) and not legacy
    return tools, ToolChoice(mode, names, parallel), legacy


def _read_function(function: Fields) -> Tool:
    definition = {key: value for key, value in function.values.items() if value is not None}
    if not function.required("name", str):
        raise invalid(function.param("name"), "expected a name, but got an empty string")
    function.optional("description", str)
    function.optional("strict", bool)
    function.free_form("parameters")
    for key, value in function.values.items():
        check_depth(function.param(key), value)
    return Tool(definition)


def _read_choice(fields: Fields, key: str) -> tuple[_Mode, tuple[str, ...] | None]:
    value = fields.values.get(key)
    if value is None or type(value) is str:
        return _MODES[fields.word(key, _MODES) or "auto"], None
    if type(value) is not dict:
        raise wrong_type(key, "a string or an object", value)
    choice = fields.required_child(key)
    if choice.values.get("type") != "allowed_tools":
        name = _read_reference(choice)
        return "required", None if name is None else (name,)
    # OpenAI nests the set; SMG and the Responses API put it beside `type`.
    allowed = choice.child("allowed_tools") or choice
    mode = _MODES[allowed.word("mode", ("auto", "required")) or "auto"]
    if not allowed.has("tools"):
        raise allowed.missing("tools")
    references = [_read_reference(item) for item in allowed.children("tools")]
    if not references and mode == "required":
        raise invalid(
            allowed.param("tools"), "a tool call is required, but no tool is allowed", "empty_array"
        )
    if not references:
        return "none", None
    return mode, tuple(dict.fromkeys(name for name in references if name is not None))


def _read_reference(reference: Fields) -> str | None:
    """The name of the function meant; None for another kind of tool."""
    if reference.word("type") not in ("function", None):
        reference.relay_only("type")
        return None
    named = reference if reference.has("name") else reference.required_child("function")
    return named.required("name", str)
