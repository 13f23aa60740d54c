"""The same bytes as a remote tensor's descriptor, and as each side of the exchange of NIXL metadata."""

import asyncio
import io
from contextlib import nullcontext, suppress
from types import SimpleNamespace
from unittest import mock

from fuzz.cutting import same_however_cut
from fuzz.fake_peer import run, settle
from herder.wire.descriptor import MAGIC, Descriptor
from herder.wire.metadata import ANSWER, ASK, LENGTH, MetadataListener, fetch_metadata
from herder.wire.nixl import NixlError
from herder.wire.tensors import BadTensor

SEEDS = [
    *(
        Descriptor(address=2**40, generation=2**41, key=-7, port=18515, host=host).encode()
        for host in ("127.0.0.1", "::1", "::ffff:127.0.0.1%lo")
    ),
    *(LENGTH.pack(len(message)) + message for message in (ASK, ANSWER + b"agent")),
]
WORDS = {MAGIC, ASK, ANSWER, SEEDS[-2], b"::", b"%", b"\0", b"\xff" * 8}


def _descriptor(data):
    with suppress(BadTensor):
        descriptor = Descriptor.decode(data)
        assert descriptor.encode() == data
        # What the socket module does with a host before it connects.
        assert b"\0" not in descriptor.host.encode("idna")
        return descriptor


def _fetch(data):
    link = SimpleNamespace(sendall=len, makefile=lambda mode: io.BytesIO(data))
    sockets = SimpleNamespace(create_connection=lambda *_: nullcontext(link))
    with suppress(NixlError), mock.patch("herder.wire.metadata.socket", sockets):
        metadata = fetch_metadata("127.0.0.1", 1)
        assert data.startswith(LENGTH.pack(len(ANSWER + metadata)) + ANSWER + metadata)
        return metadata


class _Writer:
    written = b""

    def write(self, data):
        self.written += data

    async def drain(self):
        pass

    def close(self):
        pass


async def _serve(pieces):
    reader, writer = asyncio.StreamReader(), _Writer()
    serving = asyncio.create_task(MetadataListener(b"agent")._serve(reader, writer))
    for piece in pieces:
        reader.feed_data(piece)
        await settle(1)
    reader.feed_eof()
    await serving
    return writer.written


def check(data):
    return _descriptor(data) or _fetch(data) or same_however_cut(lambda pieces: run(_serve(pieces)), data)
