"""Reads the tools that the gateway runs: MCP servers, and hosted tools."""

from collections.abc import Mapping
from typing import get_args
from urllib.parse import urlsplit

from herder.api.fields import Fields, invalid, quoted
from herder.api.responses.shapes import Json, unsupported
from herder.api.tool_options import hosted_tool, read_label, read_names, unversioned
from herder.core.tool_servers import (
    ALL_TOOLS,
    NO_TOOLS,
    HostedKind,
    ServedTools,
    ToolFilter,
    ToolServer,
    bearer,
)

_KINDS: Mapping[str, HostedKind] = {kind: kind for kind in get_args(HostedKind)}
_ELSEWHERE = {
    "connector_id": "connectors are OpenAI's own; give a 'server_url'",
    "tunnel_id": "tunnels are OpenAI's own; give a 'server_url'",
    "command": "only the gateway's operator can name a program as a server",
}


def is_served(type: str) -> bool:
    return type == "mcp" or unversioned(type) in _KINDS


def searches_cache_only(tool: Fields) -> bool:
    """Codex declares such a search by default. The gateway has no cache of the web, so there is no tool."""
    type = str(tool.values.get("type")).strip().lower()
    return unversioned(type) == "web_search" and tool.values.get("external_web_access") is False


def read_served(type: str, tool: Fields, served: ServedTools) -> Json:
    """Adds the tool to `served`. Its echo is stored, so it holds no secret."""
    if type == "mcp":
        return _read_server(tool, served)
    given = {key: value for key, value in tool.values.items() if value is not None}
    container = given.get("container")
    if isinstance(container, dict):
        given |= {"container": None, **{key: container.get(key) for key in ("file_ids", "network_policy")}}
        if isinstance(policy := container.get("network_policy"), dict):
            shown = {key: value for key, value in policy.items() if key != "domain_secrets"}
            tool.values["container"] = container | {"network_policy": shown}
    if isinstance(filters := given.get("filters"), dict) and filters.keys() <= {"allowed_domains"}:
        given |= {"filters": None, **filters}
    served.hosted.append(hosted_tool(_KINDS[unversioned(type)], type, tool.param("type"), given))
    return {"type": type, **tool.values}


def read_chosen(type: str, reference: Fields, served: ServedTools) -> Json:
    """Notes a reference in `tool_choice`, and gives its echo."""
    if type == "mcp":
        label, name = read_label(reference, "server_label"), reference.optional("name", str)
        echo = {"type": type, "server_label": label, "name": name}
    else:
        label, name = unversioned(type), None
        echo = {"type": "web_search_preview" if label == "web_search" else label}  # The SDK's only spelling.
    if label not in [*(each.label for each in served.servers), *(each.kind for each in served.hosted)]:
        raise invalid("tool_choice", f"the request has no tool or server {quoted(label)}")
    served.chosen.append((label, name))
    return echo


def _read_server(tool: Fields, served: ServedTools) -> Json:
    for key, reason in _ELSEWHERE.items():
        if tool.has(key):
            raise unsupported(tool.param(key), reason)
    headers = tool.optional("headers", dict) or {}
    if any(type(value) is not str for value in headers.values()):
        raise invalid(tool.param("headers"), "expected a string as each value", "invalid_type")
    server = ToolServer(
        label=read_label(tool, "server_label"),
        param=tool.param("server_url"),
        url=(tool.optional("server_url", str) or "").strip() or None,
        headers=headers | bearer(tool.optional("authorization", str)),
        description=tool.optional("server_description", str),
    )
    server.allowed, allowed = _read_filter(tool, "allowed_tools", ALL_TOOLS)
    approval = _read_approval(tool, server)
    tool.close(("defer_loading", "allowed_callers"))
    served.servers.append(server)
    return {
        "type": "mcp",
        "server_label": server.label,
        "server_url": server.url and _origin(server.url),
        "server_description": server.description,
        "allowed_tools": allowed,
        "require_approval": approval,
        "headers": None,
    }


def _read_approval(tool: Fields, server: ToolServer) -> str | Json:
    if type(tool.values.get("require_approval")) is not dict:
        word = tool.word("require_approval", ("always", "never")) or "always"
        server.never_ask = ALL_TOOLS if word == "never" else NO_TOOLS
        return word
    rules = tool.required_child("require_approval")
    server.always_ask, always = _read_filter(rules, "always", NO_TOOLS)
    server.never_ask, never = _read_filter(rules, "never", NO_TOOLS)
    return {"always": always, "never": never}


def _read_filter(fields: Fields, key: str, absent: ToolFilter) -> tuple[ToolFilter, object]:
    if type(fields.values.get(key)) is not dict:
        names = read_names(fields, key)
        return (absent, None) if names is None else (ToolFilter(names=names), sorted(names))
    given = fields.required_child(key)
    names, read_only = read_names(given, "tool_names"), given.optional("read_only", bool)
    echo = {"tool_names": None if names is None else sorted(names), "read_only": read_only}
    return absent if names is None and read_only is None else ToolFilter(
        names=names, read_only=read_only
    ), echo


def _origin(url: str) -> str | None:
    """Many servers take their key in the path or the query."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return None
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
