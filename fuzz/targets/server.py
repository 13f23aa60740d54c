"""A client's bytes to the HTTP/1.1 server. Each request is answered in turn, and nothing is left waiting."""

import weakref

from fuzz.cutting import same_however_cut
from fuzz.fake_peer import FakeConnection, run, settle
from herder.core.call import Call
from herder.core.errors import HerderError
from herder.server.bodies import Bodies
from herder.server.connection import Connection
from herder.server.reply import Reply
from herder.settings.gateway import RequestSettings

H2C = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\n"
PLAIN = b"POST /a?b=%20 HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\nhi"
SEEDS = [
    PLAIN * 2,
    b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2;a=b\r\nhi\r\n1\r\n!\r\n0\r\nx: y\r\n\r\n"
    + PLAIN,
    b"POST / HTTP/1.1\r\n%bContent-Length: 2\r\n\r\nhi" % H2C + PLAIN,
    b"PUT / HTTP/1.1\r\n%bTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n" % H2C,
    b"POST / HTTP/1.1\r\nExpect: 100-continue\r\nConnection: close\r\nContent-Length: 1\r\n\r\na",
    b"POST / HTTP/1.1\r\nContent-Encoding: deflate\r\nContent-Length: 9\r\n\r\nx\x9cK\x04\x00\x00b\x00b",
    b"HEAD http://x/ HTTP/1.1\r\nAccept: a\r\nAccept: b\r\nEmpty:\r\n\r\nGET / HTTP/1.0\r\n\r\n",
    b"GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nframes",
    b"CONNECT x:443 HTTP/1.1\r\n\r\n",
    b"GET / HTTP/1.1\r\n\r\n" * 12,
]
WORDS = {line + b"\r\n" for each in SEEDS for line in each.split(b"\r\n")}
WORDS |= {b"Connection: keep-alive\r\n", b"Proxy-Connection: upgrade\r\n", b"Content-Encoding: gzip\r\n"}
MAX_TURNS = 10_000


class _Client(FakeConnection):
    paused = aborted = False

    def pause_reading(self):
        self.paused = True

    def resume_reading(self):
        self.paused = False

    def write_eof(self):
        self.close()

    def can_write_eof(self):
        return True

    def get_extra_info(self, name):
        return None

    def abort(self):
        self.aborted = True
        self.close()

    def forget(self):
        self._protocol = None


class _Server:
    def __init__(self):
        self.bodies = Bodies(RequestSettings(max_payload_size=2**20))
        self.seen = []
        self.current = None

    async def handle(self, http):
        assert self.current is None, "two requests are answered at once"
        self.current = http
        try:
            await self._answer(http)
        finally:
            self.current = None

    async def _answer(self, http):
        # The gateway quotes these in its errors.
        "".join([http.path, *http.query, *http.query.values()]).encode()
        try:
            body = await self.bodies.read(http)
        except HerderError as error:
            error.__traceback__ = None  # As `Front` does.
            # Which of two faults is met first, and whether the body has ended by then, depends on the cuts.
            self.seen.append("refused")
            http.keep_alive = False
            return
        self.bodies.release(body)
        self.seen.append((http.method, http.target, dict(http.headers), http.keep_alive, body))
        Reply(http, Call("id"), 1).send(body)


async def _come_to_rest(connection, server):
    for _ in range(MAX_TURNS):
        arrival = server.current and server.current.arrival
        if connection.task is None or (arrival and not arrival.done()):
            return
        await settle(1)
    raise AssertionError("a request hangs")


async def _exchange(pieces):
    server, connections = _Server(), set()
    connection = Connection(server.handle, connections, 1, 1)
    client = _Client(connection)
    for piece in pieces:
        assert not client.paused or client.is_closing(), "the server waits for a client that it does not read"
        client.deliver([piece])
        await _come_to_rest(connection, server)
    assert not client.aborted, "a request was not answered"
    task, freed = connection.task, weakref.ref(connection)
    client.close()
    client.forget()
    await settle(4)
    assert not task or task.done(), "a request outlives its client"
    del connection, task
    assert not connections
    assert freed() is None, "the connection is in a reference cycle"
    return server.seen


def check(data):
    return same_however_cut(lambda pieces: run(_exchange(pieces)), data)
