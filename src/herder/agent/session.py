"""One session with an MCP server, on the official SDK. Importing this takes about a second."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar
from urllib.parse import urlsplit

import anyio
import httpx2
import mcp_types as types
import msgspec
from mcp import Client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from herder.agent.config import Program, Remote
from herder.agent.failures import Disconnected, ServerFailure, Undelivered
from herder.agent.transports import Transports
from herder.core.tool_servers import ToolResult, ToolSpec
from herder.net.guard import Blocked, Guard

T = TypeVar("T")

MAX_TOOLS = 1024
MAX_PAGES = 128
MAX_LISTING_BYTES = 4 * 2**20
CLOSE_TIMEOUT = 10.0
_WRONG_TRANSPORT = (400, 404, 405)


class Sessions:
    """Makes sessions. Build it off the event loop."""

    def __init__(self, guard: Guard) -> None:
        self._transports = Transports(guard)
        # Their lines hold whole URLs and messages, and so secrets. Failures are reported in other words.
        for name in ("mcp.client", "httpx2", "httpcore2"):
            logging.getLogger(name).setLevel(logging.CRITICAL)

    def start(self, address: Program | Remote, on_change: Callable[[], None]) -> "Session":
        return Session(self._transports, address, on_change)


class Session:
    """The SDK's scopes must be left by the task that entered them, so each session has its own task."""

    def __init__(
        self, transports: Transports, address: Program | Remote, on_change: Callable[[], None]
    ) -> None:
        self._transports = transports
        self._on_change = on_change
        self._client: Client | None = None
        self._failure: Exception = Undelivered("the connection was closed")
        self._status = 0
        self._called = False
        self._settled = asyncio.Event()
        self._over = asyncio.Event()
        self.task = asyncio.create_task(self._live(address))

    @property
    def over(self) -> bool:
        return self._over.is_set()

    @property
    def opened(self) -> bool:
        return self._client is not None

    def close(self) -> None:
        """`task` ends once the server has been told, or its process has gone."""
        self._over.set()

    async def list_tools(self) -> list[ToolSpec]:
        tools: dict[str, ToolSpec] = {}
        cursor, size = None, 0
        for _ in range(MAX_PAGES):
            page = await self._page(cursor)
            specs = list(map(_spec, page.tools))
            size += len(msgspec.json.encode(specs))
            tools |= {spec.name: spec for spec in specs}
            if len(tools) > MAX_TOOLS or size > MAX_LISTING_BYTES:
                break
            if not (cursor := page.next_cursor):
                return list(tools.values())
        raise ServerFailure(
            f"it lists more than {MAX_TOOLS} tools, or {MAX_LISTING_BYTES // 2**20} MiB of them"
        )

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        self._called = True
        return _result(await self._ask(lambda client: client.call_tool(name, arguments)))

    async def _page(self, cursor: str | None) -> types.ListToolsResult:
        return await self._ask(lambda client: client.list_tools(cursor=cursor))

    async def _ask(self, question: Callable[[Client], Awaitable[T]]) -> T:
        await self._settled.wait()
        if self._client is None:
            raise self._failure
        if self.over:
            raise Undelivered("the connection was closed")
        try:
            return await question(self._client)
        except Exception as error:
            raise _explain(error) from None

    async def _live(self, address: Program | Remote) -> None:
        scope = anyio.CancelScope()

        async def bound_the_goodbye() -> None:
            await self._over.wait()
            scope.deadline = anyio.current_time() + (CLOSE_TIMEOUT if self.opened else 0)

        watch = asyncio.create_task(bound_the_goodbye())
        try:
            with scope:
                for candidate in _candidates(address):
                    self._status = 0
                    try:
                        return await self._hold(candidate)
                    except Exception as error:
                        refused = self._status >= 300 and Disconnected(f"it answered HTTP {self._status}")
                        self._failure = refused or _explain(error)
                        if self.opened or self._status not in _WRONG_TRANSPORT:
                            return None
        finally:
            watch.cancel()
            self._over.set()
            self._settled.set()
        return None

    async def _hold(self, address: Program | Remote) -> None:
        client = Client(
            self._watched(address),
            client_info=types.Implementation(name="herder", version="1"),
            message_handler=self._notice,
            cache=None,
            validate_tool_results=False,
        )
        async with client:
            self._client = client
            self._settled.set()
            await self._over.wait()

    @asynccontextmanager
    async def _watched(self, address: Program | Remote) -> AsyncIterator[Any]:
        """Notices at once that the server has gone, so that no call is sent to a dead session."""
        forward, incoming = anyio.create_memory_object_stream[Any]()

        async def pass_on(messages: Any) -> None:
            try:
                async for message in messages:
                    await forward.send(message)
            except (anyio.BrokenResourceError, anyio.ClosedResourceError):
                pass
            finally:
                forward.close()
                if self.opened:
                    self.close()

        with forward, incoming:
            async with (
                self._transports.open(address, self._note_status, lambda: self._called) as (
                    messages,
                    outgoing,
                ),
                anyio.create_task_group() as tasks,
            ):
                tasks.start_soon(pass_on, messages)
                yield incoming, outgoing
                tasks.cancel_scope.cancel()

    def _note_status(self, status: int) -> None:
        self._status = status

    async def _notice(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._on_change()


def _candidates(address: Program | Remote) -> list[Program | Remote]:
    if isinstance(address, Program) or address.protocol:
        return [address]
    both = [msgspec.structs.replace(address, protocol=protocol) for protocol in ("streamable", "sse")]
    return [*reversed(both)] if urlsplit(address.url).path.rstrip("/").endswith("/sse") else [*both]


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__


def _explain(error: Exception) -> Exception:
    causes = list(_causes(error))

    def found(*kinds: type[BaseException]) -> BaseException | None:
        return next((cause for cause in causes if isinstance(cause, kinds)), None)

    if blocked := found(Blocked):
        return Blocked(str(blocked))
    if connecting := found(httpx2.ConnectError, httpx2.ConnectTimeout):
        tls = found(ssl.SSLError) or "SSL" in str(connecting)
        return Undelivered("its TLS certificate or handshake is not valid" if tls else "it cannot be reached")
    if found(SessionNotFoundError):
        return Undelivered("it has forgotten the session")
    if unreadable := found(httpx2.DecodingError):
        return ServerFailure(str(unreadable))
    if found(
        ConnectionClosedError, httpx2.TransportError, anyio.BrokenResourceError, anyio.ClosedResourceError
    ):
        return Disconnected("the connection was lost")
    if refusal := found(MCPError):
        return ServerFailure(str(refusal))
    if isinstance(system := found(OSError), OSError):
        return ServerFailure(f"it cannot be started ({system.strerror})")
    return ServerFailure("it does not speak MCP")


def _spec(tool: types.Tool) -> ToolSpec:
    hints = tool.annotations.model_dump(by_alias=True, exclude_none=True) if tool.annotations else None
    return ToolSpec(
        name=tool.name, description=tool.description, parameters=tool.input_schema, annotations=hints
    )


def _result(result: types.CallToolResult) -> ToolResult:
    text = "\n".join(map(_as_text, result.content))
    if not text and result.structured_content is not None:
        text = msgspec.json.encode(result.structured_content).decode()
    images = [(each.mime_type, each.data) for each in result.content if isinstance(each, types.ImageContent)]
    return ToolResult(text, "error" if result.is_error else None, tuple(images))


def _as_text(block: types.ContentBlock) -> str:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return f"{block.name}: {block.uri}"
    if isinstance(block, types.EmbeddedResource):
        resource = block.resource
        return resource.text if isinstance(resource, types.TextResourceContents) else f"[file {resource.uri}]"
    return f"[{block.mime_type} {block.type}]"
