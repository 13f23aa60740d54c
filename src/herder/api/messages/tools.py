"""The tools of a Messages request, and the choice among them."""

from typing import Any

import msgspec

from herder.api.fields import Fields, check_depth, invalid, quoted
from herder.api.messages.served_tools import choose, read_served
from herder.core.request import Tool, ToolChoice
from herder.core.tool_servers import ServedTools

HINTS = frozenset({"cache_control", "defer_loading", "eager_input_streaming"})


def read_tools(fields: Fields, served: ServedTools) -> tuple[list[Tool], ToolChoice]:
    tools, names = [], set()
    for item in fields.children("tools"):
        kind = item.word("type") or "custom"
        if kind == "custom":
            tools.append(_read_tool(item))
            names.add(tools[-1].name)
        elif kind.startswith("tool_search_tool_"):
            continue  # The model is shown deferred tools too, so a search has nothing left to find.
        elif not read_served(kind, item, served):
            item.relay_only(f"type={kind:.64}")
            names.add(item.optional("name", str) or "")
    choice = fields.child("tool_choice")
    return tools, _read_choice(choice, names, served) if choice else ToolChoice()


def _read_tool(item: Fields) -> Tool:
    definition: dict[str, Any] = {"name": item.required("name", str)}
    if not definition["name"]:
        raise invalid(item.param("name"), "expected a name, but got an empty string")
    description = item.optional("description", str)
    if examples := item.optional("input_examples", list):
        check_depth(item.param("input_examples"), examples)
        description = f"{description or ''}\nExample inputs: {msgspec.json.encode(examples).decode()}".strip()
    if description is not None:
        definition["description"] = description
    if not item.has("input_schema"):
        raise item.missing("input_schema")
    definition["parameters"] = item.free_form("input_schema")
    if item.flag("strict"):
        definition["strict"] = True
    item.close(HINTS, {"allowed_callers": ["direct"]})
    return Tool(definition)


def _read_choice(choice: Fields, names: set[str], served: ServedTools) -> ToolChoice:
    kind = choice.word("type", ("auto", "any", "tool", "none"))
    if kind is None:
        raise choice.missing("type")
    parallel = not choice.flag("disable_parallel_tool_use")
    name = choice.required("name", str) if kind == "tool" else None
    choice.close()
    if kind in ("auto", "none"):
        return ToolChoice("auto" if kind == "auto" else "none", None, parallel)
    if not (names or served):
        raise invalid("tool_choice", "a tool call is required, but the request has no tools")
    if name is not None and name not in names:
        if choose(name, served):
            return ToolChoice("required", (), parallel)
        raise invalid("tool_choice.name", f"the request has no tool named {quoted(name)}")
    return ToolChoice("required", None if name is None else (name,), parallel)
