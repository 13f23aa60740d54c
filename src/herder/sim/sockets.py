"""What simulated workers need of their machine's sockets."""

import os
import socket
from contextlib import ExitStack, suppress
from pathlib import Path


def reserve_port(port: int, reservations: ExitStack) -> bool:
    """Whether this TCP port of loopback is free. Holding its UDP twin keeps other simulators off it."""
    with ExitStack() as trial, suppress(OSError):
        trial.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", port))
        socket.create_server(("127.0.0.1", port)).close()
        reservations.push(trial.pop_all())
        return True
    return False


def cut_connections(port: int, peer_port: int | None = None) -> None:
    """Shuts down the connections that this process accepted on `port`: all, or the one from `peer_port`.

    The death of the process would do so, and grpcio has no call for it.
    """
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
