"""Runs one tool call. Whatever goes wrong becomes a result that the model sees."""

import asyncio
import time
from typing import Any

from msgspec.structs import replace

from herder.agent.failures import ServerFailure
from herder.agent.toolbox import Offer
from herder.core.metrics import OVERFLOW, Metrics
from herder.core.tool_servers import ToolResult
from herder.net.guard import Blocked
from herder.settings.mcp import McpSettings

MAX_UNLISTED_NAMES = 200
"""Tool names from servers that requests name, before further ones share one metric label."""


class Runner:
    def __init__(self, settings: McpSettings, metrics: Metrics) -> None:
        self._timeout = settings.mcp_tool_timeout_secs
        self._max_chars = settings.mcp_max_result_chars
        self._unlisted_names: set[str] = set()
        labels = ("model", "tool_name")
        self._calls = metrics.counter("smg_mcp_tool_calls_total", "MCP tool calls.", *labels, "result")
        self._durations = metrics.histogram("smg_mcp_tool_duration_seconds", "Time in MCP tools.", *labels)

    async def run(self, offer: Offer, arguments: dict[str, Any], model: str) -> ToolResult:
        started, outcome = time.monotonic(), "cancelled"
        try:
            result = await self._call(offer, offer.config.arguments(arguments | offer.fixed))
            outcome = "error" if result.failure else "success"
        finally:
            labels = (model, self._label(offer))
            self._calls.add((*labels, outcome))
            self._durations.observe(labels, time.monotonic() - started)
        if (excess := len(result.text) - self._max_chars) > 0:
            return replace(
                result, text=f"{result.text[: self._max_chars]}\n[{excess} more characters were cut]"
            )
        return result

    async def _call(self, offer: Offer, arguments: dict[str, Any]) -> ToolResult:
        try:
            async with asyncio.timeout(self._timeout):
                return await offer.link.connection.call(offer.remote_name, arguments)
        except TimeoutError:
            return ToolResult(f"The tool did not answer within {self._timeout:g} s.", "error")
        except (ServerFailure, Blocked) as failure:
            return ToolResult(f"The tool's server failed: {failure}", "error")

    def _label(self, offer: Offer) -> str:
        name, known = offer.spec.name[:64], self._unlisted_names
        if not offer.link.listed and name not in known:
            if len(known) >= MAX_UNLISTED_NAMES:
                return OVERFLOW
            known.add(name)
        return name
