"""A web server on loopback that holds a test's files."""

import asyncio
import contextlib

from aiohttp import web


class Origin:
    def __init__(self):
        self.files = {}
        """By path: bytes, or a handler."""
        self.requests = []
        self.open = asyncio.Event()
        self.open.set()

    def url(self, path, content=None, host="127.0.0.1"):
        if content is not None:
            self.files[path] = content
        return f"{self.scheme}://{host}:{self.port}{path}"

    async def handle(self, request):
        self.requests.append(request)
        await self.open.wait()
        content = self.files.get(request.path)
        if callable(content):
            return await content(request)
        return web.Response(status=404 if content is None else 200, body=content)


def redirect(location):
    async def handle(request):
        return web.Response(status=302, headers={"location": location, "set-cookie": "seen=1"})

    return handle


@contextlib.asynccontextmanager
async def open_origin(tls=None):
    origin = Origin()
    runner = web.ServerRunner(web.Server(origin.handle, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    origin.scheme, origin.port = "https" if tls else "http", runner.addresses[0][1]
    try:
        yield origin
    finally:
        await runner.cleanup()
