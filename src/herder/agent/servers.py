"""Finds the server that a request means: one of the operator's, or one behind the guard."""

import asyncio
import logging
from contextlib import ExitStack
from typing import NamedTuple

from msgspec.structs import replace

from herder.agent.addresses import clean_headers, clean_url, same_server
from herder.agent.config import McpConfig, Remote, ServerConfig
from herder.agent.connection import Connection, Dialer
from herder.agent.failures import ServerFailure
from herder.agent.pool import Pool
from herder.core.errors import InvalidRequest, SetupError, Unsupported
from herder.core.tool_servers import HostedTool, ToolServer, ToolSpec
from herder.net.guard import Guard
from herder.settings.mcp import McpSettings

log = logging.getLogger(__name__)


class Link(NamedTuple):
    config: ServerConfig
    connection: Connection
    listed: bool
    """Whether the operator's file has the server."""


class Servers:
    def __init__(self, settings: McpSettings) -> None:
        self.config = config = _config_at(settings.mcp_config_path)
        try:
            guard = Guard(settings.mcp_allowed_hosts)
        except SetupError as error:
            raise SetupError(f"--mcp-allowed-hosts: {error}") from None
        self._dialer = Dialer(guard, settings.mcp_connect_timeout_secs)
        self._pool = Pool(self._dialer, config)
        self._listed = {
            name: Link(server, Connection(server.address, self._dialer, config), listed=True)
            for name, server in config.servers.items()
        }
        self._watchers: list[asyncio.Task[None]] = []
        self._warned: set[tuple[str, str]] = set()

    async def start(self) -> None:
        """Waits only for the servers that are required."""
        self._watchers = [asyncio.create_task(self._watch(link)) for link in self._listed.values()]
        for link in self._listed.values():
            if link.config.required and (problem := await self._problem(link, refresh=False)):
                raise SetupError(f"the required MCP server {link.config.name!r} cannot be used: {problem}")

    async def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*self._watchers, return_exceptions=True)
        self._pool.close()
        await self._dialer.close()

    def hosting(self, tool: HostedTool) -> tuple[Link, str]:
        """The server and the name of the tool that stands for it."""
        if tool.kind not in self.config.hosted:
            message = f"No MCP server is set up for tools of type {tool.type!r} (--mcp-config-path)"
            raise Unsupported(message, param=tool.param)
        server, name = self.config.hosted[tool.kind]
        return self._listed[server], name

    def link(self, server: ToolServer, tenant: str, scope: ExitStack) -> Link:
        try:
            url = None if server.url is None else clean_url(server.url)
            headers = clean_headers(server.headers)
            listed = self._find(server.label, url)
            if listed is None:
                if url is None:
                    raise ValueError("it has no URL, and the gateway has no server of that name")
                remote = Remote(url, headers, guarded=True)
                config = ServerConfig(name=url, address=remote, policy=self.config.policy)
            elif not headers:
                return listed
            elif isinstance(listed.config.address, Remote):
                config, remote = listed.config, replace(listed.config.address, headers=headers)
            else:
                raise ValueError("it takes no token or headers")
        except ValueError as error:
            message = f"Invalid MCP server {server.label!r}: {error}"
            raise InvalidRequest(message, param=server.param) from None
        return Link(config, scope.enter_context(self._pool.lend(tenant, remote)), listed is not None)

    def _find(self, label: str, url: str | None) -> Link | None:
        if url is None:
            return self._listed.get(label)
        there = [
            link
            for link in self._listed.values()
            if isinstance(link.config.address, Remote) and same_server(link.config.address.url, url)
        ]
        return min(there, key=lambda link: link.config.name != label, default=None)

    async def _watch(self, link: Link) -> None:
        known, refresh = None, False
        while True:
            problem = await self._problem(link, refresh)
            if problem != known:
                if problem:
                    log.warning("the MCP server %r cannot be used: %s", link.config.name, problem)
                else:
                    log.info("the MCP server %r is back", link.config.name)
            if self.config.refresh_interval is None:
                return
            known, refresh = problem, True
            await asyncio.sleep(self.config.refresh_interval)

    async def _problem(self, link: Link, refresh: bool) -> str | None:
        try:
            listing = await link.connection.tools(refresh)
        except ServerFailure as failure:
            return str(failure)
        self._warn_of_unmatched(link.config, listing)
        names = {tool.name for tool in listing}
        wanted = (tool for server, tool in self.config.hosted.values() if server == link.config.name)
        return next((f"it has no tool {tool!r}" for tool in wanted if tool not in names), None)

    def _warn_of_unmatched(self, server: ServerConfig, listing: list[ToolSpec]) -> None:
        for entry in server.unmatched(listing):
            if (server.name, entry) not in self._warned:
                self._warned.add((server.name, entry))
                log.warning("%s has no effect: the MCP server %r lists no such tool", entry, server.name)


def _config_at(path: str | None) -> McpConfig:
    if path is None:
        return McpConfig()
    from herder.agent.config_file import read_mcp_config

    return read_mcp_config(path)
