"""How a process connects to its supervisor: it passes in one end of a new socket pair.

The door is itself a pair, of which children inherit the outer end. Unlike a socket's file, it cannot be
reached by another user, be removed with old temporary files, or have too long a path.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator, Callable, Iterator

from msgspec import Struct

KNOCK_SECS = 2.0


class Door(Struct, frozen=True):
    inner: int
    outer: int
    """The descriptor that a child must inherit."""


@contextlib.contextmanager
def new_door() -> Iterator[Door]:
    inner, outer = socket.socketpair()
    with inner, outer:
        yield Door(inner.fileno(), outer.fileno())


@contextlib.asynccontextmanager
async def admitting(door: Door, new_protocol: Callable[[], asyncio.Protocol]) -> AsyncIterator[None]:
    loop, knocked = asyncio.get_running_loop(), asyncio.Event()

    async def admit(inner: socket.socket) -> None:
        while await knocked.wait():
            knocked.clear()
            with contextlib.suppress(OSError):  # No knock is left, or its process has died since.
                for descriptor in socket.recv_fds(inner, 1, 1)[1]:
                    os.set_inheritable(descriptor, False)
                    await loop.connect_accepted_socket(new_protocol, socket.socket(fileno=descriptor))

    with _end(door.inner, timeout=0) as inner:
        loop.add_reader(inner, knocked.set)
        task = asyncio.create_task(admit(inner))
        try:
            yield
        finally:
            loop.remove_reader(inner)
            task.cancel()
            await asyncio.wait([task])


@contextlib.asynccontextmanager
async def entering(door: Door, protocol: asyncio.Protocol) -> AsyncIterator[None]:
    """Await an answer within the scope: macOS may drop a socket that its sender closes on the way."""
    ours, theirs = socket.socketpair()
    with theirs, _end(door.outer, timeout=KNOCK_SECS) as outer:
        await asyncio.get_running_loop().create_unix_connection(lambda: protocol, sock=ours)
        socket.send_fds(outer, [b"\0"], [theirs.fileno()])
        yield


def _end(descriptor: int, timeout: float) -> socket.socket:
    os.set_inheritable(descriptor, False)  # A tool that the gateway runs has no business there.
    end = socket.socket(fileno=os.dup(descriptor))
    end.settimeout(timeout)
    return end
