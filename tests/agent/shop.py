"""An MCP server on the official SDK. Run as a program, it speaks over stdio."""

import asyncio
import contextlib
import os
import socket

import uvicorn
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp_types import ToolAnnotations

TOOLS = ["find_order", "get_tracking", "refund", "fail", "wait", "long", "search", "draw", "process"]


class _Listener(uvicorn.Server):
    def capture_signals(self):
        return contextlib.nullcontext()


class Shop:
    def __init__(self, protocol="streamable"):
        self.protocol = protocol
        self.calls = []
        self.headers = []
        self.methods = []
        self.waiting = self.most_waiting = self.cancelled = 0
        self.release = asyncio.Event()
        self.port = 0
        self._serving = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/{'sse' if self.protocol == 'sse' else 'mcp'}"

    def server(self):
        server = MCPServer("shop", log_level=None)

        @server.tool(annotations=ToolAnnotations(read_only_hint=True, open_world_hint=False))
        async def find_order(customer: str) -> str:
            """Finds a customer's last order."""
            self.calls.append(("find_order", customer))
            return f"order 7 of {customer}"

        @server.tool(annotations=ToolAnnotations(read_only_hint=True))
        async def get_tracking(order: int) -> str:
            self.calls.append(("get_tracking", order))
            return f"order {order} is in Brest"

        @server.tool()
        async def refund(order: int) -> str:
            self.calls.append(("refund", order))
            return "refunded"

        @server.tool()
        async def fail() -> str:
            raise ToolError("out of stock")

        @server.tool()
        async def wait() -> str:
            self.calls.append(("wait",))
            self.waiting += 1
            self.most_waiting = max(self.most_waiting, self.waiting)
            try:
                await self.release.wait()
            except asyncio.CancelledError:
                self.cancelled += 1
                raise
            finally:
                self.waiting -= 1
            return "done"

        @server.tool(structured_output=False)
        async def long(size: int) -> str:
            return "x" * size

        @server.tool()
        async def search(query: str, limit: int = 1, allowed_domains: list[str] | None = None) -> str:
            self.calls.append(("search", query, limit, allowed_domains))
            return f"{query}: see https://example.org/tides."

        @server.tool()
        async def draw(prompt: str) -> Image:
            return Image(data=b"png", format="png")

        @server.tool()
        async def process() -> str:
            return f"{os.getpid()} {os.environ.get('SHOP')} {os.environ.get('HERDER_SECRET')}"

        return server

    async def start(self):
        server = self.server()
        inner = server.sse_app() if self.protocol == "sse" else server.streamable_http_app()

        async def app(scope, receive, send):
            if scope["type"] == "http":
                self.methods.append(scope["method"])
                self.headers.append(headers := {k.decode(): v.decode() for k, v in scope["headers"]})
                refused = 401 if headers.get("authorization") == "Bearer expired" else None
                if self.protocol == "legacy" and headers.get("mcp-method") == "server/discover":
                    refused = 400
                if refused:
                    await send({"type": "http.response.start", "status": refused})
                    return await send({"type": "http.response.body"})
            return await inner(scope, receive, send)

        listening = socket.create_server(("127.0.0.1", self.port))
        self.port = listening.getsockname()[1]
        self._listener = _Listener(uvicorn.Config(app, log_config=None, access_log=False, ws="none"))
        self._serving = asyncio.create_task(self._listener.serve([listening]))
        async with asyncio.timeout(60):
            while not self._listener.started:  # noqa: ASYNC110
                await asyncio.sleep(0.005)
        return self

    async def stop(self):
        """As if killed: every connection is cut."""
        if serving := self._serving:
            self._serving = None
            for server in self._listener.servers:
                server.close()
            for connection in list(self._listener.server_state.connections):
                connection.transport.abort()
            for task in self._listener.server_state.tasks:
                task.cancel()
            serving.cancel()
            await asyncio.wait([serving])
            await self._listener.lifespan.shutdown()


if __name__ == "__main__":
    Shop().server().run()
