"""A lasting link to one server: it reconnects when needed, and remembers the server's tools."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

from herder.agent.config import McpConfig, Program, Remote
from herder.agent.failures import Disconnected, ServerFailure, Undelivered
from herder.core.tool_servers import ToolResult, ToolSpec
from herder.net.guard import Guard

if TYPE_CHECKING:
    from herder.agent.session import Session, Sessions

T = TypeVar("T")


class Dialer:
    """Loads the SDK when it is first needed, and knows every session that has yet to end."""

    def __init__(self, guard: Guard, timeout: float) -> None:
        self.timeout = timeout
        self._guard = guard
        self._loading: asyncio.Future[Sessions] | None = None
        self._open: set[Session] = set()

    async def load(self) -> "Sessions":
        if self._loading is None:
            self._loading = asyncio.ensure_future(asyncio.to_thread(self._import))
        return await asyncio.shield(self._loading)

    def keep(self, session: "Session") -> "Session":
        def give_up() -> None:
            """Whoever waits has its own timeout, but may have left."""
            if not session.opened:
                session.close()

        def forget(_: object) -> None:
            timer.cancel()
            self._open.discard(session)

        timer = asyncio.get_running_loop().call_later(self.timeout + 1, give_up)
        self._open.add(session)
        session.task.add_done_callback(forget)
        return session

    async def close(self) -> None:
        for session in self._open:
            session.close()
        await asyncio.gather(*(session.task for session in self._open), return_exceptions=True)

    def _import(self) -> "Sessions":
        from herder.agent.session import Sessions

        return Sessions(self._guard)


class Connection:
    """Its methods raise `ServerFailure`, or `Blocked` by the guard."""

    def __init__(self, address: Program | Remote, dialer: Dialer, config: McpConfig) -> None:
        self._address = address
        self._dialer = dialer
        self._config = config
        self._session: Session | None = None
        self._calls: dict[Session, int] = {}
        self._tools: list[ToolSpec] = []
        self._fresh_until = 0.0
        self._listing = asyncio.Lock()

    async def tools(self, refresh: bool = False) -> list[ToolSpec]:
        if refresh or self._stale:
            await self._dialer.load()
            try:
                async with asyncio.timeout(self._dialer.timeout), self._listing:
                    if refresh or self._stale:
                        self._tools = await self._ask(lambda session: session.list_tools(), Disconnected)
                        self._fresh_until = time.monotonic() + self._config.tool_ttl
            except TimeoutError:
                self.close()
                raise ServerFailure(f"it did not answer within {self._dialer.timeout:g} s") from None
        return self._tools

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        failed = True
        try:
            result = await self._ask(lambda session: session.call(name, arguments), Undelivered)
            failed = bool(result.failure)
            return result
        finally:
            if failed and self._config.refresh_on_error:
                self._forget_tools()

    def close(self) -> None:
        """Calls that are running may finish. A later one opens a new session."""
        session, self._session = self._session, None
        if session and session not in self._calls:
            session.close()

    @property
    def _stale(self) -> bool:
        return time.monotonic() >= self._fresh_until

    def _forget_tools(self) -> None:
        self._fresh_until = 0.0

    async def _ask(self, question: Callable[["Session"], Awaitable[T]], repeatable: type[Disconnected]) -> T:
        """A session from before the server's restart shows itself only when it is used."""
        reused = self._session is not None and self._session.opened and not self._session.over
        try:
            return await self._ask_once(question)
        except repeatable:
            if not reused:
                raise
        return await self._ask_once(question)

    async def _ask_once(self, question: Callable[["Session"], Awaitable[T]]) -> T:
        sessions = await self._dialer.load()
        if self._session is None or self._session.over:
            self._forget_tools()
            self._session = self._dialer.keep(sessions.start(self._address, self._forget_tools))
        session = self._session
        self._calls[session] = self._calls.get(session, 0) + 1
        try:
            return await question(session)
        except Disconnected:
            if session is self._session:
                self._session = None
            raise
        finally:
            self._calls[session] -= 1
            if not self._calls[session]:
                del self._calls[session]
                if session is not self._session:
                    session.close()
