"""Reads `--mcp-config-path`, a file in SMG's format."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from ipaddress import ip_address, ip_network
from typing import Literal, get_args
from urllib.parse import quote, urlsplit

from herder.agent.addresses import clean_headers, clean_url
from herder.agent.config import DENIED, McpConfig, Policy, Program, Remote, ServerConfig, ToolConfig, Trust
from herder.core.tool_servers import HostedKind, bearer
from herder.settings.yaml_nodes import Node, read_yaml

_KINDS: Mapping[str, HostedKind] = {kind: kind for kind in get_args(HostedKind)}
_BUILTIN_TYPES: Mapping[str, HostedKind] = {"web_search_preview": "web_search", **_KINDS}
_FORMATS = {"passthrough": None, **{f"{name}_call": kind for name, kind in _KINDS.items()}}
_TRUST: Mapping[str, Trust] = {level: level for level in get_args(Trust)}
_PROTOCOLS: Mapping[str, Literal["stdio", "sse", "streamable"]] = {
    "stdio": "stdio",
    "sse": "sse",
    "streamable": "streamable",
    "streamable_http": "streamable",
    "http": "streamable",
}
_PROGRAM_KEYS = ("command", "args", "envs")
_REMOTE_KEYS = ("url", "token", "headers")
_SERVER_KEYS = (
    "name",
    "protocol",
    "proxy",
    "required",
    "internal",
    "tools",
    "builtin_type",
    "builtin_tool_name",
)

Keys = Mapping[str, Node]


def read_mcp_config(path: str) -> McpConfig:
    top = read_yaml(path).keys("servers", "warmup", "pool", "inventory", "proxy", "policy")
    if not top["servers"].written:
        raise top["servers"].error("is missing")
    pool = top["pool"].keys("max_connections", "idle_timeout")
    inventory = top["inventory"].keys("enable_refresh", "tool_ttl", "refresh_interval", "refresh_on_error")
    interval = inventory["refresh_interval"].number(60, least=1)
    policy = top["policy"].keys("default", "servers", "tools")
    config = McpConfig(
        policy=Policy(default=_decision(policy["default"])),
        max_connections=int(pool["max_connections"].number(100, least=1)),
        idle_timeout=pool["idle_timeout"].number(300),
        tool_ttl=inventory["tool_ttl"].number(300),
        refresh_interval=interval if inventory["enable_refresh"].flag(True) else None,
        refresh_on_error=inventory["refresh_on_error"].flag(True),
    )
    for node in top["servers"].items():
        _add_server(config, node.keys(*_SERVER_KEYS, *_PROGRAM_KEYS, *_REMOTE_KEYS), top["proxy"], policy)
    for node in top["warmup"].items():
        keys = node.keys("label", *_REMOTE_KEYS)
        name, remote = keys["label"].text(), _remote(keys, None, top["proxy"])
        config.servers.setdefault(name, ServerConfig(name=name, address=remote, policy=_policy(policy, name)))
    _check_policy_names(policy, config)
    return config


def _add_server(config: McpConfig, keys: Keys, proxy: Node, policy: Keys) -> None:
    name, protocol = keys["name"].text(), keys["protocol"].choice(_PROTOCOLS)
    if name in config.servers:
        raise keys["name"].error("is that of an earlier server")
    for key in _REMOTE_KEYS if protocol == "stdio" else _PROGRAM_KEYS:
        if keys[key]:
            raise keys[key].error(f"is not a key of {protocol} servers")
    address: Program | Remote
    if protocol == "stdio":
        args = [each.verbatim() for each in keys["args"].items()]
        address = Program(name, keys["command"].text(), args, keys["envs"].texts())
    else:
        address = _remote(keys, protocol, keys["proxy"] if keys["proxy"].written else proxy)
    config.servers[name] = ServerConfig(
        name=name,
        address=address,
        policy=_policy(policy, name),
        required=keys["required"].flag(),
        internal=keys["internal"].flag(),
        tools={tool: _tool(node) for tool, node in keys["tools"].entries().items()},
    )
    if keys["builtin_type"] or keys["builtin_tool_name"]:
        kind = keys["builtin_type"].choice(_BUILTIN_TYPES)
        if kind in config.hosted:
            raise keys["builtin_type"].error(f"is that of the server {config.hosted[kind][0]!r} too")
        config.hosted[kind] = name, keys["builtin_tool_name"].text()


def _remote(keys: Keys, protocol: Literal["sse", "streamable"] | None, proxy: Node) -> Remote:
    url = _url(keys["url"])
    try:
        headers = clean_headers(keys["headers"].texts() | bearer(keys["token"].optional_text()))
    except ValueError as error:
        raise (keys["headers"] or keys["token"]).error(f"cannot be sent: {error}") from None
    return Remote(url, headers, protocol, _proxy_for(url, proxy))


def _url(node: Node) -> str:
    try:
        return clean_url(node.text())
    except ValueError:
        raise node.error("must be an http:// or https:// URL") from None


def _proxy_for(url: str, node: Node) -> str | None:
    keys, target = node.keys("http", "https", "no_proxy", "username", "password"), urlsplit(url)
    exempt = (keys["no_proxy"].optional_text() or "").lower().replace(",", " ").split()
    if not keys[target.scheme].optional_text() or any(
        _covers(each, target.hostname or "") for each in exempt
    ):
        return None
    proxy = urlsplit(_url(keys[target.scheme]))
    if user := keys["username"].optional_text():
        login = f"{quote(user, safe='')}:{quote(keys['password'].verbatim(), safe='')}"
        proxy = proxy._replace(netloc=f"{login}@{proxy.netloc.rpartition('@')[2]}")
    return proxy.geturl()


def _covers(pattern: str, host: str) -> bool:
    try:
        return ip_address(host) in ip_network(pattern, strict=False)
    except ValueError:
        return fnmatchcase(host, pattern.lstrip(".")) or host.endswith("." + pattern.lstrip("."))


def _tool(node: Node) -> ToolConfig:
    keys = node.keys("alias", "response_format", "arg_mapping")
    mapping = keys["arg_mapping"].keys("renames", "defaults", "overrides")
    return ToolConfig(
        alias=keys["alias"].optional_text(),
        kind=keys["response_format"].choice(_FORMATS) if keys["response_format"] else None,
        renames={ours: theirs.text() for ours, theirs in mapping["renames"].entries().items()},
        defaults={key: value.json() for key, value in mapping["defaults"].entries().items()},
        overrides={key: value.json() for key, value in mapping["overrides"].entries().items()},
    )


def _policy(policy: Keys, server: str) -> Policy:
    prefix = f"{server}:"
    rules = policy["tools"].entries().items()
    tools = {
        key.removeprefix(prefix).strip(): _decision(rule) for key, rule in rules if key.startswith(prefix)
    }
    own = policy["servers"].entries().get(server)
    if own is None:
        return Policy(default=_decision(policy["default"]), tools=tools)
    keys = own.keys("trust_level", "default")
    trust = keys["trust_level"].choice(_TRUST) if keys["trust_level"] else "standard"
    return Policy(default=_decision(keys["default"]), trust=trust, tools=tools)


def _decision(node: Node) -> str | None:
    if node.is_mapping():
        return node.keys("deny_with_reason")["deny_with_reason"].text()
    return DENIED if node and node.word(("allow", "deny")) == "deny" else None


def _check_policy_names(policy: Keys, config: McpConfig) -> None:
    """A rule with a misspelt server would deny nothing."""
    for name, rule in policy["servers"].entries().items():
        if name not in config.servers:
            raise rule.error("is not the name of a server in this file")
    for name, rule in policy["tools"].entries().items():
        if not name.startswith(tuple(f"{server}:" for server in config.servers)):
            raise rule.error("must be written SERVER:TOOL, with a server of this file")
