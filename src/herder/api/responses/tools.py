"""A request's tools. Models know only functions, so namespaces and custom tools are shown as such."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from herder.api.fields import Fields, Leftovers, invalid, quoted, wrong_type
from herder.api.responses.served_tools import is_served, read_chosen, read_served, searches_cache_only
from herder.api.responses.shapes import Json, unsupported
from herder.core.request import Tool, ToolChoice
from herder.core.tool_servers import ServedTools

CUSTOM_ARGUMENT = "input"
TOOL_SEARCH = "tool_search"

_Mode = Literal["auto", "none", "required"]
_MODES: dict[str, _Mode] = {"auto": "auto", "none": "none", "required": "required"}
_HINTS = frozenset({"cache_control", "defer_loading", "output_schema", "allowed_callers"})


class Target(Struct, frozen=True):
    """What a function that the model calls is to the client."""

    name: str
    namespace: str | None = None
    kind: str = "function"


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class Toolset:
    def __init__(self) -> None:
        self.functions: list[Tool] = []
        self.served = ServedTools()
        self._targets: dict[str, Target] = {}
        self._by_own_name: dict[str, list[str]] = {}
        self._by_namespace: dict[str | None, list[str]] = {}
        self._adding = False

    def declare(self, fields: Fields) -> list[Json]:
        """Reads the request's own tools, which come first, and gives the echo of those in effect."""
        tools = [tool for tool in fields.children("tools") if not searches_cache_only(tool)]
        return [self._read_tool(tool, None, "") for tool in tools]

    def add(self, item: Fields) -> list[Json]:
        """Reads an item's tools. A name that is taken keeps its meaning, as searches find a tool again."""
        self._adding = True
        return [self._read_tool(tool, None, "") for tool in item.children("tools")]

    def add_from(self, items: Iterable[Json]) -> None:
        for item in items:
            if item["type"] in ("tool_search_output", "additional_tools"):
                self.add(Fields({"tools": list(map(_spendable, item["tools"]))}, "input.", Leftovers()))

    def read_choice(self, fields: Fields) -> tuple[ToolChoice, str | Json]:
        """With its echo."""
        mode, names, echo = self._read_choice(fields)
        return ToolChoice(mode, names, fields.flag("parallel_tool_calls", True)), echo

    def target(self, called: str) -> Target:
        """Models sometimes leave out the namespace."""
        meant = self._meant(called)
        return self._targets[meant[0]] if len(meant) == 1 else Target(called)

    def _meant(self, name: str) -> list[str]:
        return [name] if name in self._targets else self._by_own_name.get(name, [])

    def _read_tool(self, tool: Fields, namespace: str | None, about: str) -> Json:
        kind = tool.word("type") or "function"
        if is_served(kind) and not namespace:
            if self._adding:
                raise unsupported(tool.param("type"), f"a tool of type {quoted(kind)} belongs in 'tools'")
            return read_served(kind, tool, self.served)
        if kind == TOOL_SEARCH and not namespace:
            return self._read_search(tool)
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
        shown = "\n\n".join(filter(None, (about, description))) or description
        self._offer(tool, Target(name, namespace, kind), {"description": shown, **signature})
        return echo

    def _read_search(self, tool: Fields) -> Json:
        """The model is shown deferred tools too, so a search on the server has nothing left to find."""
        execution = tool.word("execution", ("client", "server")) or "server"
        about = {"description": tool.optional("description", str), "parameters": tool.free_form("parameters")}
        if execution == "client":
            self._offer(tool, Target(TOOL_SEARCH, None, TOOL_SEARCH), about)
        return {"type": TOOL_SEARCH, "execution": execution, **about}

    def _offer(self, tool: Fields, target: Target, about: Json) -> None:
        tool.close(_HINTS)
        flat = flat_name(target.namespace, target.name)
        if flat in self._targets:
            if self._adding:
                return
            raise invalid(tool.param("name"), f"another tool is already named {quoted(flat)}")
        self._targets[flat] = target
        self._by_own_name.setdefault(target.name, []).append(flat)
        self._by_namespace.setdefault(target.namespace, []).append(flat)
        definition = {"name": flat, **about}
        self.functions.append(Tool({key: value for key, value in definition.items() if value is not None}))

    def _read_choice(self, fields: Fields) -> tuple[_Mode, tuple[str, ...] | None, str | Json]:
        value = fields.values.get("tool_choice")
        if value is None or type(value) is str:
            mode = _MODES[fields.word("tool_choice", _MODES) or "auto"]
            if mode == "required" and not (self.functions or self.served):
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


def names_in(tools: Iterable[Json], namespace: str | None = None) -> list[str]:
    """The model's names for the tools of an item."""
    names = []
    for tool in tools:
        name = tool.get("name") or tool["type"]
        names += names_in(tool["tools"], name) if "tools" in tool else [flat_name(namespace, name)]
    return names


def _spendable(tool: Json) -> Json:
    """A copy for `Fields`, which empties what it reads."""
    copy = dict(tool)
    if "tools" in tool:
        copy["tools"] = list(map(_spendable, tool["tools"]))
    if "format" in tool:
        copy["format"] = dict(tool["format"])
    return copy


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
