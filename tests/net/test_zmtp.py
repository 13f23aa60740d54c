"""Herder's side of ZeroMQ's protocol, against libzmq."""

import asyncio
import tempfile

import pytest
import zmq
import zmq.asyncio

from herder.net import zmtp

LIMIT = 8 * 2**20
MESSAGES = [[b""], [b"a", b"", bytes(255)], [bytes(256)], [b"head", bytes(range(256)) * 20_000, b"tail"]]


class Bound:
    def __init__(self, path):
        self.path = path
        self.messages, self.changes = asyncio.Queue(), asyncio.Queue()
        self.context = zmq.asyncio.Context()
        self.sockets = []

    async def bind(self, kind, silence=None):
        def receive(identity, frames):
            self.messages.put_nowait((identity, frames))

        self.socket = zmtp.Socket(kind, receive, LIMIT, self.changes.put_nowait, silence)
        await self.socket.bind_file(self.path)

    def connect(self, kind, **options):
        self.sockets.append(socket := self.context.socket(kind))
        for name, value in {"reconnect_ivl": -1, **options}.items():
            setattr(socket, name, value)
        socket.connect(f"ipc://{self.path}")
        return socket


@pytest.fixture
async def bound():
    with tempfile.TemporaryDirectory() as folder:
        yield (each := Bound(f"{folder}/socket"))
        each.socket.close()
        each.context.destroy(linger=0)
        await asyncio.sleep(0)


async def test_messages_of_every_shape_go_both_ways_in_order(bound):
    await bound.bind(b"ROUTER")
    dealer = bound.connect(zmq.DEALER, identity=b"\0\0")
    assert await bound.changes.get() == b"\0\0"

    for frames in MESSAGES * 2:
        await dealer.send_multipart(frames)
        bound.socket.partners[b"\0\0"].send([memoryview(frame) for frame in frames])

    assert [await dealer.recv_multipart() for _ in MESSAGES * 2] == MESSAGES * 2
    assert [await bound.messages.get() for _ in MESSAGES * 2] == [(b"\0\0", each) for each in MESSAGES * 2]


async def test_a_pull_socket_takes_from_several(bound):
    await bound.bind(b"PULL")

    for word in b"one", b"two":
        await bound.connect(zmq.PUSH).send(word)

    assert {(await bound.messages.get())[1][0] for _ in range(2)} == {b"one", b"two"}


async def test_a_newcomer_takes_over_its_identity(bound):
    await bound.bind(b"ROUTER")
    bound.connect(zmq.DEALER, identity=b"id")
    await bound.changes.get()
    second = bound.connect(zmq.DEALER, identity=b"id")
    await bound.changes.get()

    bound.socket.partners[b"id"].send([b"hello"])

    assert await second.recv() == b"hello"
    second.close()
    assert (await bound.changes.get(), bound.socket.partners) == (b"id", {})


async def test_the_last_message_before_closing_arrives(bound):
    await bound.bind(b"ROUTER")
    dealer = bound.connect(zmq.DEALER, identity=b"id", reconnect_ivl=100)

    bound.socket.partners[await bound.changes.get()].send([b"abort"])
    bound.socket.close()

    assert await dealer.recv() == b"abort"


async def test_a_partner_that_answers_no_ping_is_dropped_and_an_idle_one_stays(bound, monkeypatch):
    monkeypatch.setattr(zmtp, "HEARTBEAT_SECS", 0.05)
    await bound.bind(b"ROUTER", silence=0.5)
    bound.connect(zmq.DEALER, identity=b"idle")
    await bound.changes.get()
    _, stopped = await asyncio.open_unix_connection(bound.path)

    stopped.write(zmtp.GREETING + zmtp.ready({b"socket-TYPE": b"DEALER", b"Identity": b"stopped"}))

    assert [await bound.changes.get() for _ in range(2)] == [b"stopped"] * 2
    assert list(bound.socket.partners) == [b"idle"]
    stopped.close()


async def test_a_partners_pings_are_answered(bound):
    await bound.bind(b"PULL")
    push = bound.connect(zmq.PUSH, heartbeat_ivl=20, heartbeat_timeout=2000)

    await asyncio.sleep(2.2)

    assert len(bound.socket.connections) == 1
    await push.send(b"still here")
    assert await bound.messages.get() == (b"", [b"still here"])


PUSHER = zmtp.GREETING + zmtp.ready({b"Socket-Type": b"PUSH"})


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (b"GET / HTTP/1.1\r\n".ljust(64), "does not speak ZMTP"),
        (zmtp.GREETING.replace(b"NULL\0", b"PLAIN"), "NULL mechanism"),
        (zmtp.GREETING + zmtp.ready({b"Socket-Type": b"PUB"}), "no PUSH socket"),
        (zmtp.GREETING + zmtp.command(zmtp.READY + b"\x0bSocket"), "cut short"),
        (zmtp.GREETING + b"\0\1a", "before READY"),
        (PUSHER + b"\x08\1a", "malformed"),
        (PUSHER + zmtp.frame_head(0, LIMIT + 1), "is over"),
        (PUSHER + b"\1\0" * (LIMIT // zmtp.FRAME_OVERHEAD + 2), "is over"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_broken_partner_is_cut_off_with_the_cause_logged(bound, caplog, sent, cause):
    await bound.bind(b"PULL")
    reader, writer = await asyncio.open_unix_connection(bound.path)

    writer.write(sent)

    assert (await reader.read()).startswith(zmtp.GREETING)
    assert (cause in caplog.text, bound.messages.empty()) == (True, True)
    writer.close()
