"""The operator's MCP servers, and the rules for their tools."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from msgspec import Struct, field

from herder.core.tool_servers import HostedKind, ToolSpec

DENIED = "the operator does not allow it"
Trust = Literal["trusted", "standard", "untrusted", "sandboxed"]


class Program(Struct, frozen=True):
    server: str
    command: str
    args: list[str]
    variables: dict[str, str]


class Remote(Struct, frozen=True):
    url: str
    headers: dict[str, str]
    protocol: Literal["streamable", "sse"] | None = None
    """None tries both."""
    proxy: str | None = None
    guarded: bool = False


class ToolConfig(Struct, frozen=True, kw_only=True):
    alias: str | None = None
    kind: HostedKind | None = None
    renames: dict[str, str] = field(default_factory=dict)
    """From the model's name for an argument to the server's."""
    defaults: dict[str, Any] = field(default_factory=dict)
    overrides: dict[str, Any] = field(default_factory=dict)

    def arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        return (
            self.defaults | {self.renames.get(key, key): each for key, each in given.items()} | self.overrides
        )

    def parameters(self, schema: dict[str, Any]) -> dict[str, Any]:
        """The schema of what is left for the model to give."""
        shown = {theirs: ours for ours, theirs in self.renames.items()}
        schema = dict(schema)
        if isinstance(properties := schema.get("properties"), dict):
            free = (key for key in properties if key not in self.overrides)
            schema["properties"] = {shown.get(key, key): properties[key] for key in free}
        if isinstance(required := schema.get("required"), list):
            filled = self.defaults | self.overrides
            schema["required"] = [shown.get(key, key) for key in map(str, required) if key not in filled]
        return schema


class Policy(Struct, frozen=True, kw_only=True):
    """A decision is the reason for a denial, or None to allow."""

    default: str | None = None
    trust: Trust = "standard"
    tools: dict[str, str | None] = field(default_factory=dict)

    def objection(self, tool: ToolSpec, names: Iterable[str]) -> str | None:
        """The first of the tool's `names` that has a rule decides."""
        for name in names:
            if name in self.tools:
                return self.tools[name]
        if self.trust == "trusted":
            return None
        # A tool that says nothing of itself is taken at its worst, as MCP prescribes.
        read_only = tool.hint("readOnlyHint", False)
        if self.trust == "sandboxed":
            contained = read_only and not tool.hint("openWorldHint", True)
            return None if contained else "a sandboxed server may only read its own data"
        if self.trust == "untrusted" and not read_only and tool.hint("destructiveHint", True):
            return "an untrusted server may not destroy data"
        return self.default


class ServerConfig(Struct, frozen=True, kw_only=True):
    name: str
    address: Program | Remote
    policy: Policy
    required: bool = False
    internal: bool = False
    """Clients are not shown its listing and its calls."""
    tools: dict[str, ToolConfig] = field(default_factory=dict)

    def rule_names(self, tool: ToolSpec, listing: Sequence[ToolSpec]) -> list[str]:
        """What a policy rule may call the tool. A rule for a listed name is for that tool alone."""
        alias = self.tools[tool.name].alias if tool.name in self.tools else None
        return [tool.name, alias] if alias and all(each.name != alias for each in listing) else [tool.name]

    def unmatched(self, listing: Sequence[ToolSpec]) -> list[str]:
        """Words for each entry of the file that names none of these tools."""
        listed = {tool.name for tool in listing}
        ruled = {name for tool in listing for name in self.rule_names(tool, listing)}
        entries = [f"tools.{name}" for name in self.tools if name not in listed]
        rules = [f"the policy rule '{self.name}:{name}'" for name in self.policy.tools if name not in ruled]
        return entries + rules


class McpConfig(Struct, kw_only=True):
    servers: dict[str, ServerConfig] = field(default_factory=dict)
    hosted: dict[HostedKind, tuple[str, str]] = field(default_factory=dict)
    """The server and the tool that stand for each kind."""
    policy: Policy = field(default_factory=Policy)
    """For servers that only requests name."""
    max_connections: int = 100
    idle_timeout: float = 300
    tool_ttl: float = 300
    refresh_interval: float | None = 60
    refresh_on_error: bool = True
