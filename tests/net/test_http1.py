import asyncio

import pytest

from herder.core.call import Flow
from herder.net.endpoint import Endpoint, NetworkError
from herder.net.http1 import HttpClient, WholeReply
from tests.server.rig import eventually

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nhi"
CLOSE = None


class Server:
    """Answers each request with the next list of writes."""

    def __init__(self):
        self.replies = []
        self.requests = []
        self.connections = 0
        self.closed = 0

    async def serve(self, reader, writer):
        self.connections += 1
        try:
            while True:
                self.requests.append(await reader.readuntil(b"\r\n\r\n"))
                for piece in self.replies.pop(0):
                    if piece is CLOSE:
                        return
                    writer.write(piece)
                    await writer.drain()
        except (asyncio.IncompleteReadError, ConnectionError):
            self.closed += 1
        finally:
            writer.close()

    async def get(self, headers=None, sink=None, flow=None):
        sink = sink or WholeReply(2**30)
        await self.client.request("GET", "/", sink, headers or {}, flow=flow)
        return sink.status, bytes(sink.content)


@pytest.fixture
async def server():
    server = Server()
    listener = await asyncio.start_server(server.serve, "127.0.0.1", 0)
    server.client = HttpClient(Endpoint(*listener.sockets[0].getsockname()), idle_timeout=0.5)
    yield server
    server.client.disconnect()
    listener.close()


@pytest.mark.parametrize(
    "writes",
    [
        [bytes([byte]) for byte in OK],
        [b"HTTP/1.1 100 Continue\r\n\r\n", OK],
        [b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nh\r\n1\r\ni\r\n0\r\nx: 1\r\n\r\n"],
        [b"HTTP/1.0 200 OK\r\n\r\nhi", CLOSE],
    ],
)
async def test_each_framing_gives_the_body(server, writes):
    server.replies = [writes, [OK]]

    assert [await server.get(), await server.get()] == [(200, b"hi")] * 2
    assert server.connections == 1 + (CLOSE in writes)


@pytest.mark.parametrize(
    ("writes", "cause"),
    [
        ([CLOSE], "without a reply"),
        ([OK[:-1], CLOSE], "middle"),
        ([b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nhi\r\n", CLOSE], "middle"),
        ([b"\0\0\0\4\0\0\0\0\0"], "not HTTP"),
        ([b"HTTP/1.1 200 OK\r\n" + b"a: b\r\n" * 300_000], "too long"),
    ],
)
async def test_a_broken_reply_is_an_error(server, writes, cause):
    server.replies = [writes]

    with pytest.raises(NetworkError, match=cause):
        await server.get()


async def test_a_kept_connection_that_the_server_closes_is_replaced(server):
    server.replies = [[OK], [CLOSE], [OK]]

    assert [await server.get(), await server.get()] == [(200, b"hi")] * 2


async def test_idle_connections_are_closed(server):
    server.replies = [[OK]]

    await server.get()

    await eventually(lambda: server.closed == 1 and not server.client.connections)


async def test_cancelling_or_a_failing_sink_closes_the_connection(server):
    server.replies = [[], [OK[:-1]]]
    request = asyncio.create_task(server.get())
    await eventually(lambda: server.requests)

    request.cancel()
    with pytest.raises(NetworkError, match="over 0 bytes"):
        await server.get(sink=WholeReply(0))

    await eventually(lambda: server.closed == 2)


async def test_a_paused_flow_stops_the_reading(server):
    size = 2**25
    server.replies = [[b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n" % size, bytes(size)]]
    flow = Flow()

    class Pausing(WholeReply):
        def head(self, status, headers):
            flow.pause()

    sink = Pausing(size)
    request = asyncio.create_task(server.get(sink=sink, flow=flow))
    await eventually(lambda: flow.paused)
    await asyncio.sleep(0.1)
    assert len(sink.content) < size / 4
    flow.resume()
    assert len((await request)[1]) == size


async def test_a_header_value_cannot_start_another_header(server):
    server.replies = [[OK]]

    await server.get({"x-id": "a\r\nx-admin: 1"})

    assert b"\r\nx-id: ax-admin: 1\r\n" in server.requests[0]
