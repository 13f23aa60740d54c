"""A server's reply to the HTTP/1.1 client. Whatever it was, the next request must get its own."""

import asyncio

from fuzz.cutting import same_however_cut
from fuzz.fake_peer import FakeEndpoint, run, settle
from herder.net.endpoint import NetworkError
from herder.net.http1 import HttpClient, WholeReply

PLAIN = b"HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\nnext"
SEEDS = [
    PLAIN,
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2;a=b\r\nhi\r\n1\r\n!\r\n0\r\nx: y\r\n\r\n",
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n",
    b"HTTP/1.0 503 Busy\r\nRetry-After: 1\r\n\r\nuntil the connection closes",
]
WORDS = {line + b"\r\n" for each in SEEDS for line in each.split(b"\r\n")}
WORDS |= {b"HTTP/1.1 101 \r\n", b"Connection: upgrade\r\nUpgrade: h2c\r\n", b"Connection: keep-alive\r\n"}


class _Reply(WholeReply):
    def head(self, status, headers):
        assert not self.status
        self.status, self.headers = status, dict(headers)


async def _ask(client, endpoint, pieces, then_close):
    reply = _Reply()
    request = asyncio.create_task(client.request("GET", "/", reply, {}, resend=False))
    await settle(1)
    endpoint.connections[-1].deliver(pieces)
    await settle(1)
    if then_close and not request.done():
        endpoint.connections[-1].close()
    await settle()
    assert request.done(), "the request hangs"
    request.result()
    return reply.status, reply.headers, bytes(reply.content)


async def _exchange(pieces):
    endpoint = FakeEndpoint()
    client = HttpClient(endpoint, idle_timeout=0)
    try:
        outcome = await _ask(client, endpoint, pieces, then_close=True)
    except NetworkError:
        outcome = None
    assert await _ask(client, endpoint, [PLAIN], then_close=False) == (
        200,
        {b"content-length": b"4"},
        b"next",
    )
    return outcome


def check(data):
    return same_however_cut(lambda pieces: run(_exchange(pieces)), data)
