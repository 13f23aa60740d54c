"""Reads the tools that the gateway runs: `mcp_servers` with their toolsets, and server tools."""

from collections.abc import Mapping

from herder.api.fields import Fields, invalid, quoted
from herder.api.tool_options import hosted_tool, read_label, read_names, unversioned
from herder.core.tool_servers import NO_TOOLS, HostedKind, ServedTools, ToolFilter, ToolServer, bearer

HOSTED: Mapping[str, HostedKind] = {"web_search": "web_search", "code_execution": "code_interpreter"}
"""By the tool's name, which is its type less the date."""
_HINTS = ("name", "cache_control", "defer_loading", "strict", "allowed_callers")


def read_servers(fields: Fields) -> ServedTools:
    return ServedTools(servers=list(map(_read_server, fields.children("mcp_servers"))))


def read_served(type: str, tool: Fields, served: ServedTools) -> bool:
    """False for a type that the gateway cannot run."""
    if type == "mcp_toolset":
        _read_toolset(tool, served)
        return True
    if kind := HOSTED.get(unversioned(type)):
        max_uses = tool.integer("max_uses", 1)
        given = {key: value for key, value in tool.values.items() if key not in _HINTS}
        served.hosted.append(hosted_tool(kind, type, tool.param(f"type={type}"), given))
        served.hosted[-1].max_uses = max_uses
    return kind is not None


def choose(name: str, served: ServedTools) -> bool:
    """Notes a `tool_choice` that is not for one of the client's tools. False if it is for nothing."""
    if HOSTED.get(name) in [tool.kind for tool in served.hosted]:
        served.chosen.append((HOSTED[name], None))
    elif served.servers:
        served.chosen.append((None, name))
    return bool(served.chosen)


def _read_server(fields: Fields) -> ToolServer:
    fields.word("type", ("url",))
    server = ToolServer(
        label=read_label(fields, "name"),
        param=fields.param("url"),
        url=(fields.optional("url", str) or "").strip() or None,
        headers=bearer(fields.optional("authorization_token", str)),
    )
    if tools := fields.child("tool_configuration"):
        names = read_names(tools, "allowed_tools")
        server.allowed = ToolFilter(names=names) if tools.flag("enabled", True) else NO_TOOLS
    fields.close()
    return server


def _read_toolset(toolset: Fields, served: ServedTools) -> None:
    label = read_label(toolset, "mcp_server_name")
    server = next((server for server in served.servers if server.label == label), None)
    if server is None:
        raise invalid(toolset.param("mcp_server_name"), f"'mcp_servers' has no server named {quoted(label)}")
    defaults = toolset.child("default_config")
    by_default = defaults is None or defaults.flag("enabled", True)
    enabled: dict[str, bool] = {}
    if configs := toolset.child("configs"):
        for name in list(configs.values):
            config = configs.child(name)
            enabled[name] = config.flag("enabled", by_default) if config else by_default
    pinned = frozenset(tool.required("name", str) for tool in toolset.children("tools")) or None
    wanted = None if by_default else frozenset(name for name in enabled if enabled[name])
    limits = [names for names in (server.allowed.names, pinned, wanted) if names is not None]
    server.allowed = ToolFilter(
        names=frozenset.intersection(*limits) if limits else None,
        without=server.allowed.without | {name for name in enabled if not enabled[name]},
    )
    toolset.close(_HINTS)
