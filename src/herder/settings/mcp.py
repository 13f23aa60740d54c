"""The tools that the gateway runs itself."""

from dataclasses import dataclass

from herder.settings.schema import setting


@dataclass(frozen=True, kw_only=True)
class McpSettings:
    """MCP"""

    mcp_config_path: str | None = setting(None, "A YAML file of MCP servers and their policies.")
    mcp_allowed_hosts: tuple[str, ...] = setting(
        (), "Non-public hosts or CIDR ranges in which requests may name MCP servers."
    )
    mcp_connect_timeout_secs: float = setting(30, "Time to reach a server and list its tools.", minimum=0.001)
    mcp_tool_timeout_secs: float = setting(120, "Time for one tool call.", minimum=0.001)
    mcp_max_turns: int = setting(32, "Model turns in one request's tool loop.", minimum=1)
    mcp_max_parallel_calls: int = setting(8, "Tool calls of one request that run at once.", minimum=1)
    mcp_max_result_chars: int = setting(100_000, "A longer tool result is cut, and says so.", minimum=1)
