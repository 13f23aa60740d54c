"""The gRPC client and its HTTP/2 framing, against a real grpcio server."""

import asyncio
import random
import ssl

import grpc
import pytest
import trustme

from herder.core.call import Flow
from herder.net.endpoint import Endpoint, NetworkError
from herder.net.grpc import Code, GrpcChannel, GrpcError
from tests.server.rig import eventually

OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.absolute_max_metadata_size", 2**20),
    ("grpc.max_metadata_size", 2**20),
]


class Server:
    def __init__(self):
        self.sent = 0
        self.open = 0
        self.peers = set()
        self.go = asyncio.Event()
        self.port = 0

    async def start(self, *options, credentials=None):
        unary, stream = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler
        methods = {
            "Echo": unary(self.echo),
            "Fail": unary(self.fail),
            "Count": stream(self.count),
            "Wait": stream(self.wait),
        }
        self.server = grpc.aio.server(options=[*OPTIONS, *options])
        self.server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("t", methods)])
        address = f"127.0.0.1:{self.port}"
        add = self.server.add_secure_port if credentials else self.server.add_insecure_port
        self.port = add(address, credentials) if credentials else add(address)
        await self.server.start()
        self.channel = GrpcChannel(Endpoint("127.0.0.1", self.port))
        return self.channel

    async def echo(self, request, context):
        return request + dict(context.invocation_metadata()).get("x-tail", "").encode()

    async def fail(self, request, context):
        await context.abort(grpc.StatusCode.NOT_FOUND, request.decode())

    async def count(self, request, context):
        for number in range(int(request)):
            self.sent += 1
            yield b"%1000d" % number

    async def wait(self, request, context):
        self.peers.add(context.peer())
        self.open += 1
        try:
            yield b"first"
            await self.go.wait()
            yield b"second"
        finally:
            self.open -= 1


@pytest.fixture
async def server():
    server = Server()
    yield server
    server.channel.disconnect()
    await server.server.stop(0)


async def collect(channel, method, request=b"", flow=None, into=None):
    messages = [] if into is None else into
    await channel.stream(f"/t/{method}", request, lambda message: not messages.append(message), {}, flow)
    return messages


@pytest.mark.parametrize("size", [0, 1, 16_379, 16_380, 65_535, 12 * 2**20])
async def test_messages_of_any_size_pass_flow_control_both_ways(server, size):
    channel = await server.start(("grpc.http2.lookahead_bytes", 1024), ("grpc.http2.bdp_probe", 0))
    message = random.Random(size).randbytes(size)

    replies = await asyncio.gather(*(channel.unary("/t/Echo", message, {}) for _ in range(3)))

    assert replies == [message] * 3


async def test_long_headers_and_trailers_are_continued(server):
    channel = await server.start()
    text = "".join(random.Random(1).choices("abcdefgh %é", k=12_000))

    assert await channel.unary("/t/Echo", b"", {"x-tail": "v" * 50_000}) == b"v" * 50_000
    with pytest.raises(GrpcError) as failure:
        await channel.unary("/t/Fail", text.encode(), {})
    assert (failure.value.code, str(failure.value)) == (Code.NOT_FOUND, text)


async def test_a_server_without_a_header_table(server):
    channel = await server.start(("grpc.http2.hpack_table_size.decoder", 0))

    assert [await channel.unary("/t/Echo", b"a", {"x-tail": "é\n"}) for _ in range(3)] == [b"a??"] * 3


async def test_an_unknown_method(server):
    with pytest.raises(GrpcError) as failure:
        await (await server.start()).unary("/t/Nothing", bytes(2**20), {})

    assert failure.value.code is Code.UNIMPLEMENTED


async def test_a_paused_stream_holds_the_server_back_and_no_other_stream(server):
    channel = await server.start()
    flow, messages = Flow(), []
    flow.pause()
    paused = asyncio.create_task(collect(channel, "Count", b"500", flow, messages))
    await eventually(lambda: len(messages) == 65)

    assert await channel.unary("/t/Echo", bytes(2**18), {}) == bytes(2**18)
    assert (len(messages), server.sent < 100) == (65, True)
    flow.resume()
    assert list(map(int, await paused)) == list(range(500))


async def test_every_way_of_leaving_cancels_the_call(server):
    channel = await server.start()
    cancelled = asyncio.create_task(collect(channel, "Wait"))
    await eventually(lambda: server.open == 1)

    cancelled.cancel()
    await channel.stream("/t/Wait", b"", lambda message: False, {})
    with pytest.raises(ZeroDivisionError):
        await channel.stream("/t/Wait", b"", lambda message: 1 / 0, {})

    await eventually(lambda: server.open == 0)
    assert len(server.peers) == 1


async def test_the_servers_stream_limit_opens_further_connections(server):
    channel = await server.start(("grpc.max_concurrent_streams", 4))
    calls = asyncio.gather(*(collect(channel, "Wait") for _ in range(10)))

    await eventually(lambda: server.open == 10)
    server.go.set()

    assert (await calls, len(server.peers)) == ([[b"first", b"second"]] * 10, 3)


async def test_the_servers_pings_are_answered(server):
    pings = [
        ("grpc.keepalive_time_ms", 50),
        ("grpc.keepalive_timeout_ms", 2000),
        ("grpc.http2.ping_timeout_ms", 2000),
    ]
    channel = await server.start(*pings, ("grpc.http2.max_pings_without_data", 0))
    call = asyncio.create_task(collect(channel, "Wait"))

    await asyncio.sleep(2.7)
    server.go.set()

    assert await call == [b"first", b"second"]


async def test_after_goaway_open_calls_end_and_new_ones_reconnect(server):
    channel = await server.start(("grpc.max_connection_age_ms", 2000))
    calls = [asyncio.create_task(collect(channel, "Wait"))]

    async with asyncio.timeout(30):
        while len(server.peers) < 2:
            await asyncio.sleep(0.1)
            calls.append(asyncio.create_task(collect(channel, "Wait")))
    server.go.set()

    assert await calls[0] == await calls[-1] == [b"first", b"second"]
    await asyncio.gather(*calls, return_exceptions=True)


async def test_a_stopped_server_fails_its_calls_and_is_found_again(server):
    channel = await server.start()
    call = asyncio.create_task(collect(channel, "Wait"))
    await eventually(lambda: server.open)

    await server.server.stop(0)

    with pytest.raises((NetworkError, GrpcError)):
        await call
    with pytest.raises(NetworkError):
        await channel.unary("/t/Echo", b"", {})
    await server.start()
    assert await channel.unary("/t/Echo", b"back", {}) == b"back"
    channel.disconnect()


async def test_mutual_tls(server):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    chain = [(issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes())]
    await server.start(credentials=grpc.ssl_server_credentials(chain, authority.cert_pem.bytes(), True))
    context = ssl.create_default_context()
    context.set_alpn_protocols(["h2"])
    authority.configure_trust(context)
    channel = server.channel = GrpcChannel(Endpoint("127.0.0.1", server.port, lambda: context))

    with pytest.raises(NetworkError):
        await channel.unary("/t/Echo", b"a", {})
    authority.issue_cert("gateway.test").configure_cert(context)
    assert await channel.unary("/t/Echo", bytes(2**20), {}) == bytes(2**20)
