"""Connections to the servers that requests name, kept for the same tenant's next request."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from herder.agent.config import McpConfig, Remote
from herder.agent.connection import Connection, Dialer
from herder.core.errors import Unavailable

_Key = tuple[str, str, frozenset[tuple[str, str]]]


@dataclass
class _Entry:
    connection: Connection
    users: int = 0
    expiry: asyncio.TimerHandle | None = None


class Pool:
    def __init__(self, dialer: Dialer, config: McpConfig) -> None:
        self._dialer = dialer
        self._config = config
        self._entries: dict[_Key, _Entry] = {}
        """The least recently used first."""

    @contextmanager
    def lend(self, tenant: str, remote: Remote) -> Iterator[Connection]:
        key = (tenant, remote.url, frozenset(remote.headers.items()))
        entry = self._entries.pop(key) if key in self._entries else self._new_entry(remote)
        self._entries[key] = entry
        entry.users += 1
        if entry.expiry:
            entry.expiry.cancel()
        try:
            yield entry.connection
        finally:
            entry.users -= 1
            if not entry.users and self._entries.get(key) is entry:
                loop = asyncio.get_running_loop()
                entry.expiry = loop.call_later(self._config.idle_timeout, self._drop, key)

    def close(self) -> None:
        for key in list(self._entries):
            self._drop(key)

    def _new_entry(self, remote: Remote) -> _Entry:
        if len(self._entries) >= self._config.max_connections:
            idle = next((key for key, entry in self._entries.items() if not entry.users), None)
            if idle is None:
                message = f"All {len(self._entries)} connections to MCP servers are in use"
                raise Unavailable(message, code="mcp_pool_exhausted", retry_after=1)
            self._drop(idle)
        return _Entry(Connection(remote, self._dialer, self._config))

    def _drop(self, key: _Key) -> None:
        entry = self._entries.pop(key)
        if entry.expiry:
            entry.expiry.cancel()
        entry.connection.close()
