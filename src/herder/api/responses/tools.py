"""A request's tools. Models know only functions, so namespaces and custom tools are shown as such."""

from typing import Literal

from msgspec import Struct

from herder.api.fields import Fields, invalid, quoted, wrong_type
from herder.api.responses.served_tools import is_served, read_chosen, read_served
from herder.api.responses.shapes import Json, unsupported
from herder.core.request import Tool, ToolChoice
from herder.core.tool_servers import ServedTools

CUSTOM_ARGUMENT = "input"

_Mode = Literal["auto", "none", "required"]
_MODES: dict[str, _Mode] = {"auto": "auto", "none": "none", "required": "required"}
_HINTS = frozenset({"cache_control", "defer_loading", "output_schema", "allowed_callers"})


class Target(Struct, frozen=True):
    """What a function that the model calls is to the client."""

    name: str
    namespace: str | None = None
    custom: bool = False


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class Toolset:
    def __init__(self, fields: Fields) -> None:
        self.functions: list[Tool] = []
        self.served = ServedTools()
        self._targets: dict[str, Target] = {}
        self._by_own_name: dict[str, list[str]] = {}
        self._by_namespace: dict[str | None, list[str]] = {}
        self.echo = [self._read_tool(tool, None, "") for tool in fields.children("tools")]
        mode, names, self.choice_echo = self._read_choice(fields)
        self.choice = ToolChoice(mode, names, fields.flag("parallel_tool_calls", True))

    def target(self, called: str) -> Target:
        """Models sometimes leave out the namespace."""
        meant = self._meant(called)
        return self._targets[meant[0]] if len(meant) == 1 else Target(called)

    def _meant(self, name: str) -> list[str]:
        return [name] if name in self._targets else self._by_own_name.get(name, [])

    def _read_tool(self, tool: Fields, namespace: str | None, about: str) -> Json:
        kind = tool.word("type") or "function"
        if is_served(kind) and not namespace:
            return read_served(kind, tool, self.served)
        if kind not in ("function", "custom") and (kind != "namespace" or namespace):
            raise unsupported(tool.param("type"), f"tools of type {quoted(kind)} are not served here")
        tool = tool.child("function") or tool  # As in the chat API.
        name = tool.required("name", str)
        if not name:
            raise invalid(tool.param("name"), "expected a name, but got an empty string")
        description = tool.optional("description", str)
        echo: Json = {"type": kind, "name": name, "description": description}
        if kind == "namespace":
            tools = [self._read_tool(each, name, description or "") for each in tool.children("tools")]
            return echo | {"description": description or "", "tools": tools}
        if kind == "function":
            signature = {"parameters": tool.free_form("parameters"), "strict": tool.optional("strict", bool)}
            echo |= signature
        else:
            echo["format"] = _read_format(tool.child("format"))
            signature = {"parameters": _custom_parameters(echo["format"])}
        tool.close(_HINTS)
        flat = flat_name(namespace, name)
        if flat in self._targets:
            raise invalid(tool.param("name"), f"another tool is already named {quoted(flat)}")
        self._targets[flat] = Target(name, namespace, kind == "custom")
        self._by_own_name.setdefault(name, []).append(flat)
        self._by_namespace.setdefault(namespace, []).append(flat)
        shown = "\n\n".join(filter(None, (about, description))) or description
        definition = {"name": flat, "description": shown, **signature}
        self.functions.append(Tool({key: value for key, value in definition.items() if value is not None}))
        return echo

    def _read_choice(self, fields: Fields) -> tuple[_Mode, tuple[str, ...] | None, str | Json]:
        value = fields.values.get("tool_choice")
        if value is None or type(value) is str:
            mode = _MODES[fields.word("tool_choice", _MODES) or "auto"]
            if mode == "required" and not self.echo:
                raise invalid("tool_choice", "a tool call is required, but the request has no tools")
            return mode, None, mode
        if type(value) is not dict:
            raise wrong_type("tool_choice", "a string or an object", value)
        choice = fields.required_child("tool_choice")
        if value.get("type") != "allowed_tools":
            names, echo = self._read_reference(choice)
            return "required", tuple(names), echo
        mode = _MODES[choice.word("mode", _MODES) or "auto"]
        if not choice.has("tools"):
            raise choice.missing("tools")
        references = [self._read_reference(each) for each in choice.children("tools")]
        echo = {"type": "allowed_tools", "mode": mode, "tools": [echo for _, echo in references]}
        allowed = tuple(dict.fromkeys(name for names, _ in references for name in names))
        if self.served.chosen:
            self.served.choice_lasts = True
            return mode, allowed, echo
        if not allowed and mode == "required":
            raise invalid("tool_choice.tools", "a tool call is required, but no tool is allowed")
        return (mode, allowed, echo) if allowed else ("none", None, echo)

    def _read_reference(self, reference: Fields) -> tuple[list[str], Json]:
        """The functions that it stands for, and its echo."""
        kind = reference.word("type") or "function"
        if is_served(kind):
            return [], read_chosen(kind, reference, self.served)
        if kind not in ("function", "custom", "namespace"):
            raise unsupported(reference.param("type"), f"tools of type {quoted(kind)} are not served here")
        reference = reference.child("function") or reference
        echo = {"type": kind, "name": (name := reference.required("name", str))}
        if kind == "namespace":
            names = self._by_namespace.get(name, [])
        else:
            if namespace := reference.optional("namespace", str):
                echo["namespace"] = namespace
            names = self._meant(flat_name(namespace, name))
        if not names:
            raise invalid("tool_choice", f"the request has no tool named {quoted(name)}")
        return names, echo


def _read_format(format: Fields | None) -> Json:
    if format is None or format.word("type", ("text", "grammar")) != "grammar":
        return {"type": "text"}
    syntax = format.word("syntax", ("lark", "regex")) or "lark"
    return {"type": "grammar", "syntax": syntax, "definition": format.required("definition", str)}


def _custom_parameters(format: Json) -> Json:
    about = "The tool's input, as free text."
    if format["type"] == "grammar":
        about = f"The tool's input. It must match this {format['syntax']} grammar:\n{format['definition']}"
    properties = {CUSTOM_ARGUMENT: {"type": "string", "description": about}}
    return {"type": "object", "properties": properties, "required": [CUSTOM_ARGUMENT]}
