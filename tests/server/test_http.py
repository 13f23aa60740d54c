"""The gateway's HTTP/1.1 server, byte by byte."""

import asyncio
import gc
import gzip
import json
import random
import socket
import ssl
import zlib

import h11
import pytest
import trustme
import websockets
from websockets.protocol import Protocol, Side

from herder.core.metrics import Metrics
from herder.core.reloader import Reloader
from herder.plugins.hooks import Hooks
from herder.server.connection import Connection
from herder.server.front import Front
from herder.server.listener import serving
from herder.server.sockets import ClientSocket
from herder.server.visit import Access, Route
from herder.settings.gateway import GatewaySettings
from tests.server.rig import eventually


class Echo:
    def __init__(self):
        self.go_on, self.cancelled = asyncio.Event(), 0
        self.go_on.set()
        self.trust = None

    async def answer(self, visit):
        try:
            await self.go_on.wait()
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        http, body = visit.http, await visit.body()
        seen = {"headers": http.headers, "query": http.query, "match": dict(http.match_info)}
        seen |= {"id": visit.call.id, "tenant": visit.call.tenant}
        visit.json(seen | {"size": len(body), "body": body[:1000].decode()})

    async def talk(self, visit):
        client = ClientSocket(visit, 2**20)
        await client.accept()
        await self.go_on.wait()
        while received := await client.receive():
            if received[0] == b"bye":
                return client.close_with(4000, "é" * 100)
            client.send(*received)
            await client.flushed()
        return None

    async def connect(self):
        return Caller(*await asyncio.open_connection("127.0.0.1", self.port, ssl=self.trust))


class Caller:
    """Reads replies with another parser than the gateway's."""

    def __init__(self, reader, writer):
        self.reader, self.writer, self._rest = reader, writer, b""

    async def reply(self, method="POST"):
        parser = h11.Connection(h11.CLIENT)
        parser.send(h11.Request(method=method, target="/", headers={"host": "x"}.items()))
        head, body = None, b""
        if self._rest:
            parser.receive_data(self._rest)
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                parser.receive_data(await asyncio.wait_for(self.reader.read(65_536), 30))
            elif isinstance(event, h11.Response):
                head = event
            elif isinstance(event, h11.Data):
                body += event.data
        self._rest = parser.trailing_data[0]
        self.headers = {name.decode(): value.decode() for name, value in head.headers}
        return head.status_code, json.loads(body) if body else None

    async def ask(self, data, method="POST"):
        self.writer.write(data)
        return await self.reply(method)

    async def closed(self):
        return await asyncio.wait_for(self.reader.read(), 30) == b""


@pytest.fixture
def echo(rig):
    async def start(secure=False, **given):
        echo, settings, tls = Echo(), GatewaySettings(**given), None
        if secure:
            authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("127.0.0.1").configure_cert(tls)
            echo.trust = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
        paths = ("/echo", "/one/{name}", "/any/{name:.+}/end", "/one/fixed")
        routes = [
            Route(method, path, echo.answer, Access.PUBLIC) for path in paths for method in ("GET", "POST")
        ]
        routes += [
            Route("POST", "/keyed", echo.answer, Access.CLIENT),
            Route("GET", "/ws", echo.talk, Access.CLIENT),
        ]
        listening = socket.create_server(("127.0.0.1", 0))
        echo.port = listening.getsockname()[1]
        handler = Front(settings, Metrics(), Reloader(), Hooks({})).handler(routes)
        await rig.stack.enter_async_context(serving(handler, listening, settings, tls))
        return echo

    return start


def post(body=b"{}", *lines, path="/echo", length=True):
    head = [f"POST {path} HTTP/1.1", "Host: x", *lines, *[f"Content-Length: {len(body)}"] * length]
    return "\r\n".join([*head, "", ""]).encode() + body


def chunked(*pieces, lines=(), trailer=b""):
    body = b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces) + b"0\r\n%b\r\n" % trailer
    return post(body, "Transfer-Encoding: chunked", *lines, length=False)


H2C = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAEAAEAAAAIAAAAB")


@pytest.mark.parametrize("seed", range(12))
async def test_requests_are_answered_in_order_however_their_bytes_are_cut(echo, seed):
    chance, caller = random.Random(seed), await (await echo(secure=seed % 3 == 2)).connect()
    forms = (post, lambda body: post(body, *H2C), chunked, lambda body: chunked(body, lines=H2C))
    bodies = [b"%d" % number * chance.choice([1, 30, 300_000]) for number in range(8)]
    data = b"".join(chance.choice(forms)(body) for body in bodies)
    heads = [data.find(b"POST", chance.randrange(len(data))) + chance.randrange(200) for _ in range(seed * 3)]
    cuts = [0, *sorted(max(each, 0) for each in heads), len(data)]

    for start, end in zip(cuts, cuts[1:], strict=False):  # noqa: RUF007
        caller.writer.write(data[start:end])
        await asyncio.sleep(0.001)

    replies = [(await caller.reply())[1] for _ in bodies]
    assert [(each["size"], each["body"]) for each in replies] == [(len(b), b[:1000].decode()) for b in bodies]


async def test_headers_are_lower_case_and_lists_are_joined_and_trailers_are_nobody_s(echo):
    caller = await (await echo()).connect()

    lines = ("Anthropic-Beta: 1 ", "anthropic-beta: 2")
    first = await caller.ask(chunked(b"a", lines=lines, trailer=b"X-Api-Key: late\r\n"))
    second = await caller.ask(post())

    assert first[1]["headers"] == {"host": "x", "anthropic-beta": "1, 2", "transfer-encoding": "chunked"}
    assert second[1]["headers"] == {"host": "x", "content-length": "2"}


async def test_of_a_repeated_header_that_is_no_list_the_first_counts(echo):
    named = {"tenant_header_name": "X-Team", "request_id_headers": ("X-Job",)}
    caller = await (await echo(api_key="key", trust_tenant_header=True, **named)).connect()
    lines = ("Authorization: Bearer key", "x-TEAM: red", "x-JOB: one")

    status, seen = await caller.ask(post(b"", *lines, *lines, "X-Job: two", path="/keyed"))

    assert (status, seen.get("tenant"), seen.get("id")) == (200, "header:red", "one")


@pytest.mark.parametrize(
    ("target", "match", "query"),
    [
        ("/echo?a=1&b=%C3%A9+x&a=2&c", {}, {"a": "1", "b": "é x", "c": ""}),
        ("/%65cho", {}, {}),
        ("http://gateway:1/echo?a=1", {}, {"a": "1"}),
        ("/one/a%2Fb%2520", {"name": "a/b%20"}, {}),
        ("/one/fixed?a", {}, {"a": ""}),
        ("/any/a/b/end", {"name": "a/b"}, {}),
    ],
)
async def test_targets(echo, target, match, query):
    status, seen = await (await (await echo()).connect()).ask(post(path=target))

    assert (status, seen["match"], seen["query"]) == (200, match, query)


async def test_head_has_no_body_and_http_1_0_closes(echo):
    caller = await (await echo()).connect()

    assert await caller.ask(b"HEAD /echo HTTP/1.1\r\n\r\n", "HEAD") == (200, None)
    assert (await caller.ask(b"GET /echo HTTP/1.0\r\n\r\n"))[0] == 200
    assert await caller.closed()


async def test_a_client_that_waits_for_100_continue_gets_it(echo):
    caller = await (await echo()).connect()

    caller.writer.write(post(b"body", "Expect: 100-continue")[:-4])

    assert (
        await asyncio.wait_for(caller.reader.readuntil(b"\r\n\r\n"), 30) == b"HTTP/1.1 100 Continue\r\n\r\n"
    )
    assert (await caller.ask(b"body"))[1]["body"] == "body"


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x16\x03\x01\x02\x00\x01", 400),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
        (b"CONNECT gateway:443 HTTP/1.1\r\n\r\n", 404),
        (post(b"ab", "Content-Length: 1"), 400),
        (post(b"ab", "Host: y"), 400),
        (post(b"0\r\n\r\n", "Transfer-Encoding: chunked"), 400),
        (post(b"1\r\na\r\nnot hex\r\n", "Transfer-Encoding: chunked", length=False), 400),
        (post(b"{}", "X-Long: " + "a" * 2**20), 431),
        (post(b"{}", *["Accept: a"] * 10_000), 431),
        (chunked(b"a", trailer=b"X-Long: %b\r\n" % (b"a" * 2**20)), 431),
    ],
    ids=lambda value: repr(value)[:40],
)
async def test_what_is_not_a_request_gets_an_error_and_ends_the_connection(echo, data, status):
    caller = await (await echo()).connect()
    assert (await caller.ask(post()))[0] == 200

    given, body = await caller.ask(data)

    assert (given, "message" in body["error"], caller.headers["connection"]) == (status, True, "close")
    assert await caller.closed()


@pytest.mark.parametrize(("path", "status"), [("/keyed", 401), ("/echo", 413)])
async def test_a_refusal_reaches_a_client_that_sends_its_whole_body_first(echo, path, status):
    caller = await (await echo(api_key="key", max_payload_size=1000)).connect()

    caller.writer.write(post(b"a" * 30_000_000, path=path))
    await asyncio.wait_for(caller.writer.drain(), 30)

    assert (await caller.reply())[0] == status
    assert await caller.closed()


async def test_over_tls_a_refused_client_is_not_left_waiting_for_the_end(echo):
    caller = await (await echo(secure=True, api_key="key")).connect()

    caller.writer.write(post(b"a" * 30_000_000, path="/keyed"))
    await asyncio.wait_for(caller.writer.drain(), 30)

    assert (await caller.reply())[0] == 401
    assert await asyncio.wait_for(caller.closed(), 7)


async def test_the_last_reply_reaches_a_client_that_has_sent_more_requests(echo):
    caller = await (await echo()).connect()

    caller.writer.write(post(b"last", "Connection: close") + post(b"a" * 30_000_000))
    await asyncio.wait_for(caller.writer.drain(), 30)

    assert (await caller.reply())[1]["body"] == "last"
    assert await caller.closed()


@pytest.mark.parametrize("target", [b"/\xff", b"/%ff", b"/echo?\xff=\xff"])
async def test_a_target_that_is_not_ascii_gets_a_reply(echo, target):
    caller = await (await echo()).connect()

    assert (await caller.ask(b"GET %b HTTP/1.1\r\n\r\n" % target))[0] in (200, 400, 404)


async def test_a_length_may_start_with_any_number_of_zeros(echo):
    data = post(b"a" * 1_000_000, f"Content-Length: {'0' * 5000}1000000", length=False)

    assert (await (await (await echo()).connect()).ask(data))[0] == 200


@pytest.mark.parametrize(
    "rest", [post(b"a" * 60_000_000), post() + post(b"a" * 1000) * 60_000], ids=["body", "more"]
)
async def test_what_nobody_reads_yet_stays_with_the_client(echo, rest):
    server = await echo()
    caller = await server.connect()
    server.go_on.clear()

    caller.writer.write(rest)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(caller.writer.drain(), 0.5)

    assert caller.writer.transport.get_write_buffer_size() > 30_000_000
    server.go_on.set()
    assert (await caller.reply())[0] == 200
    caller.writer.transport.abort()


async def test_offers_of_http_2_are_read_no_faster_than_they_are_answered(echo):
    caller = await (await echo()).connect()

    caller.writer.write(post(b"{}", *H2C) * 400_000)
    for _ in range(300):
        assert (await caller.reply())[0] == 200

    assert caller.writer.transport.get_write_buffer_size() > 30_000_000
    caller.writer.transport.abort()


@pytest.mark.parametrize("requests", [1, 3])
async def test_leaving_cancels_the_request(echo, requests):
    server = await echo()
    caller = await server.connect()
    await caller.ask(post())
    server.go_on.clear()

    caller.writer.write(post() * requests)
    caller.writer.close()

    await eventually(lambda: server.cancelled == 1, 10)


async def test_an_idle_connection_is_closed(echo):
    caller = await (await echo(idle_connection_timeout_secs=0.2)).connect()

    assert (await caller.ask(post()))[0] == 200
    assert await caller.closed()


async def test_a_tls_handshake_has_no_more_time_than_a_head(echo):
    server = await echo(secure=True, header_read_timeout_secs=0.2)
    server.trust = None

    assert await asyncio.wait_for((await server.connect()).closed(), 10)


@pytest.mark.parametrize("new_loop", [asyncio.SelectorEventLoop, None], ids=["asyncio", "uvloop"])
def test_tokens_are_not_delayed_and_a_silent_client_is_probed(new_loop):
    async def options():
        accepted, listening = asyncio.Queue(), socket.create_server(("127.0.0.1", 0))

        async def handle(http):
            accepted.put_nowait(http.connection.transport.get_extra_info("socket"))

        async with serving(handle, listening, GatewaySettings()):
            with socket.create_connection(listening.getsockname()) as client:
                client.sendall(post())
                option = (await accepted.get()).getsockopt
                return [
                    option(socket.IPPROTO_TCP, socket.TCP_NODELAY),
                    option(socket.SOL_SOCKET, socket.SO_KEEPALIVE),
                ]

    with asyncio.Runner(loop_factory=new_loop) as runner:
        assert all(runner.run(options()))


@pytest.fixture
def kept():
    """Counts the server's connections and WebSocket parsers, while no collection runs."""
    gc.collect()
    gc.disable()

    def count():
        return sum(
            type(each) is Connection or (type(each) is Protocol and each.side is Side.SERVER)
            for each in gc.get_objects()
        )

    before = count()
    yield lambda: count() - before
    gc.enable()


HANDSHAKE = (
    b"GET /ws HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
    b"Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\r\n"
)


@pytest.mark.parametrize(
    ("secure", "data"),
    [
        (False, post() * 3 + post(b"{}", *H2C) + post()[:-1]),
        (False, post(b"{}", *["Accept: a"] * 10_000)),
        (False, b"CONNECT x:1 HTTP/1.1\r\n\r\n"),
        (False, HANDSHAKE + b"\x82\xfe\xff\xff" + bytes(1000)),
        (False, HANDSHAKE + b"\x82\x01 is not masked"),
        (True, b"not TLS"),
    ],
    ids=["requests", "refused", "tunnel", "half a message", "bad frame", "failed handshake"],
)
async def test_a_closed_connection_is_freed(echo, kept, secure, data):
    server = await echo(secure)
    server.trust = None
    caller = await server.connect()

    caller.writer.write(data)
    await asyncio.wait_for(caller.reader.read(1), 30)
    caller.writer.close()

    await eventually(lambda: not kept(), 5)


TEXT = b"".join(b"%d " % number for number in range(200_000))


@pytest.mark.parametrize(
    ("encoding", "body", "result"),
    [
        ("gzip", gzip.compress(TEXT), len(TEXT)),
        ("GZIP", gzip.compress(TEXT) * 2, 2 * len(TEXT)),
        ("gzip", gzip.compress(b" " * 2**20), 2**20),
        ("deflate", zlib.compress(TEXT), len(TEXT)),
        ("deflate", zlib.compress(TEXT, wbits=-15), len(TEXT)),
        ("identity", TEXT, len(TEXT)),
        ("UTF-8", TEXT, len(TEXT)),
        ("gzip", gzip.compress(TEXT)[:-20], 400),
        ("gzip", b"\x1f not gzip", 400),
        ("br", TEXT, 415),
    ],
    ids=lambda value: repr(value)[:12],
)
async def test_content_encodings(echo, encoding, body, result):
    status, seen = await (await (await echo()).connect()).ask(post(body, f"Content-Encoding: {encoding}"))

    assert (seen["size"] if status == 200 else status) == result


async def test_a_websocket_takes_fragments_and_pings_and_closes_with_a_reason(echo):
    async with websockets.connect(f"ws://127.0.0.1:{(await echo()).port}/ws", proxy=None) as client:
        await client.send(["in ", "three ", "pieces"])
        await client.send(b"\xff" * 300_000)
        assert [await client.recv(), await client.recv()] == ["in three pieces", b"\xff" * 300_000]
        await asyncio.wait_for(await client.ping(), 30)
        await client.send("bye")
        await client.wait_closed()

    assert (client.close_code, client.close_reason) == (4000, "é" * 61)


async def test_a_websocket_refuses_a_long_message_and_holds_back_unread_ones(echo):
    server = await echo()
    server.go_on.clear()
    async with websockets.connect(f"ws://127.0.0.1:{server.port}/ws", proxy=None, max_queue=None) as client:

        async def flood():
            for _ in range(200):
                await client.send(b"a" * 250_000)

        flooding = asyncio.create_task(flood())
        assert not (await asyncio.wait([flooding], timeout=0.5))[0]
        server.go_on.set()
        await flooding
        assert {len(await client.recv()) for _ in range(200)} == {250_000}
        await client.send(b"a" * (2**20 + 1))
        await client.wait_closed()

    assert client.close_code == 1009
