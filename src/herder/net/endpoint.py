"""Where to connect, and how a connection fails."""

import asyncio
import os
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar, cast

CONNECT_TIMEOUT = 5.0

ProtocolT = TypeVar("ProtocolT", bound=asyncio.Protocol)


class NetworkError(Exception):
    """The peer could not be reached, went away or broke the protocol. The message names no address."""


class Unconnected(NetworkError):
    """Nothing was sent."""


class Unanswered(Unconnected):
    """The peer neither accepted nor refused."""


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    tls: Callable[[], ssl.SSLContext] | None = None
    """Asked for each connection, since certificates are reloaded."""

    @property
    def authority(self) -> bytes:
        host = f"[{self.host}]" if ":" in self.host else self.host
        default_port = 443 if self.tls else 80
        return (host if self.port == default_port else f"{host}:{self.port}").encode("idna")

    async def connect(self, factory: Callable[[], ProtocolT]) -> ProtocolT:
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                _, protocol = await loop.create_connection(
                    factory, self.host, self.port, ssl=self.tls() if self.tls else None
                )
        except TimeoutError:
            raise Unanswered(f"no connection within {CONNECT_TIMEOUT:g} s") from None
        except OSError as error:
            raise Unconnected(_explain(error)) from error
        return protocol


def _explain(error: OSError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return "its TLS certificate is not trusted, or is for another name"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason})"
    if isinstance(error, socket.gaierror):
        return "its host name does not resolve"
    return os.strerror(error.errno).lower() if error.errno else "the connection failed"


def as_transport(transport: asyncio.BaseTransport) -> asyncio.Transport:
    """uvloop's transports have the methods of `asyncio.Transport` without deriving from it."""
    return cast(asyncio.Transport, transport)


def one_line(text: str) -> str:
    """So that it cannot start another header."""
    return text.replace("\r", "").replace("\n", "").replace("\0", "")


def header_value(text: str) -> bytes:
    return one_line(text).encode("utf-8", "surrogateescape")
