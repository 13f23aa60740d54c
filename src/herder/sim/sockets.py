"""Cuts a server's connections as the death of its process would. grpcio has no call for that."""

import os
import socket
from contextlib import suppress
from pathlib import Path


def cut_connections(port: int, peer_port: int | None = None) -> None:
    """Shuts down the connections that this process accepted on `port`: all, or the one from `peer_port`."""
    for entry in Path("/dev/fd").iterdir():
        with suppress(OSError):
            if not entry.is_socket():
                continue
            with socket.socket(fileno=os.dup(int(entry.name))) as connection:
                if (
                    connection.family in (socket.AF_INET, socket.AF_INET6)
                    and connection.type == socket.SOCK_STREAM
                    and connection.getsockname()[1] == port
                    and peer_port in (None, connection.getpeername()[1])
                ):
                    connection.shutdown(socket.SHUT_RDWR)
