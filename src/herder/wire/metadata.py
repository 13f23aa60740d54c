"""How a worker learns a gateway's NIXL metadata.

This is the protocol of NIXL's own listener, so either end may be NIXL's. That listener is not used, since
it binds every address and lets any caller load metadata into the agent.
"""

import asyncio
import errno
import socket
import struct
from contextlib import suppress

from herder.wire.nixl import NixlError

LENGTH = struct.Struct("<Q")
ASK = b"NIXLCOMM:SEND"
ANSWER = b"NIXLCOMM:LOAD"
MAX_MESSAGE_BYTES = 2**20
MAX_CALLERS = 4096
FETCH_SECS = 5.0


def _framed(message: bytes) -> bytes:
    return LENGTH.pack(len(message)) + message


def fetch_metadata(host: str, port: int) -> bytes:
    try:
        with socket.create_connection((host, port), FETCH_SECS) as link, link.makefile("rb") as reply:
            link.sendall(_framed(ASK))
            (length,) = LENGTH.unpack(reply.read(LENGTH.size))
            message = reply.read(min(length, MAX_MESSAGE_BYTES))
    except (OSError, struct.error) as error:
        raise NixlError(f"the gateway's RDMA listener did not answer: {error}") from None
    if len(message) != length or not message.startswith(ANSWER):
        raise NixlError("what answered at the gateway's RDMA port is no NIXL listener")
    return message.removeprefix(ANSWER)


class MetadataListener:
    def __init__(self, metadata: bytes) -> None:
        self._answer = _framed(ANSWER + metadata)
        self._callers: set[asyncio.StreamWriter] = set()

    async def listen(self, host: str, port: int) -> int:
        """Descriptors carry the port, so a second gateway on the host can take any other."""
        try:
            self._server = await asyncio.start_server(self._serve, host, port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            self._server = await asyncio.start_server(self._serve, host, 0)
        return int(self._server.sockets[0].getsockname()[1])

    def close(self) -> None:
        self._server.close()
        for caller in self._callers:
            caller.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """NIXL keeps its connection for as long as it lives."""
        self._callers.add(writer)
        try:
            with suppress(OSError, asyncio.IncompleteReadError):
                while len(self._callers) <= MAX_CALLERS:
                    (length,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
                    if length > MAX_MESSAGE_BYTES:
                        break
                    if await reader.readexactly(length) == ASK:
                        writer.write(self._answer)
                        await writer.drain()
        finally:
            self._callers.discard(writer)
            writer.close()
