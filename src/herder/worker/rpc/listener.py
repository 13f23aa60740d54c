"""The worker's port."""

import socket
from dataclasses import dataclass
from pathlib import Path

import grpc

from herder.core.errors import SetupError
from herder.wire.herder_service import MAX_MESSAGE_BYTES

OPTIONS = (
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", -1),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    # Gateways may ping at any rate without being dropped for it.
    ("grpc.http2.max_ping_strikes", 0),
)


@dataclass(frozen=True)
class Listener:
    server: grpc.aio.Server
    url: str

    @classmethod
    async def bind(cls, host: str, port: int) -> "Listener":
        """Takes the port. Connections wait until the server starts."""
        host = host.strip("[] ")
        authority = f"[{host}]" if ":" in host else host
        server = grpc.aio.server(options=OPTIONS)
        try:
            _probe(host, port)
            port = server.add_insecure_port(f"{authority}:{port}")
        except (OSError, UnicodeError, RuntimeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise SetupError(f"Cannot listen on {authority}:{port}: {reason}") from error
        return cls(server, f"grpc://{authority}:{port}")

    @classmethod
    def at(cls, path: Path) -> "Listener":
        server, url = grpc.aio.server(options=OPTIONS), f"unix:{path}"
        try:
            server.add_insecure_port(url)
        except RuntimeError as error:
            raise SetupError(f"Cannot make the socket {path}; a shorter TMPDIR may help") from error
        return cls(server, url)

    async def close(self) -> None:
        await self.server.stop(None)


def _probe(host: str, port: int) -> None:
    """gRPC gives the reason for a failed bind only in its own log."""
    family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    with socket.socket(family, kind) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind(address)
