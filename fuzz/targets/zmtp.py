"""What a ZeroMQ socket sends after its greeting."""

import logging

from fuzz.cutting import same_however_cut
from fuzz.fake_peer import FakeConnection, run, settle
from herder.net import zmtp
from herder.net.zmtp import command, frame_head

MAX_BYTES = 1000
READY = zmtp.ready({b"Socket-Type": b"DEALER", b"Identity": b"\0\0"})
PING = command(zmtp.PING + b"\0\0context")
SEEDS = [READY + b"\1\3one\0\0" + PING + frame_head(0, 300) + bytes(300), READY + b"\2" + bytes(8)]
WORDS = {READY, PING, frame_head(zmtp.MORE, 2**40), b"\x05ERROR", b"\x06" + bytes(7)}


async def _receive(pieces):
    messages = []
    socket = zmtp.Socket(b"ROUTER", lambda *message: messages.append(message), MAX_BYTES, silence=1)
    logging.disable(logging.WARNING)
    try:
        FakeConnection(zmtp.Connection(socket)).deliver([zmtp.GREETING, *pieces])
    finally:
        logging.disable(logging.NOTSET)
    socket.close()
    await settle()
    assert not socket.connections
    assert all(sum(map(len, frames)) <= MAX_BYTES for _, frames in messages)
    return messages


def check(data):
    return same_however_cut(lambda pieces: run(_receive(pieces)), data)
