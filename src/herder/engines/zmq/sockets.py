"""ZMQ sockets that are read in callbacks of the event loop."""

import asyncio
import logging
import os
import stat
from collections.abc import Callable, Sequence
from pathlib import Path

import zmq

from herder.core.errors import SetupError
from herder.wire.tensors import Buffer

log = logging.getLogger(__name__)

MESSAGES_AT_ONCE = 64
QUEUED_MESSAGES = 100_000
LINGER_MS = 100
"""Lets the last aborts out."""
EVENTS, READABLE, NOBLOCK, SNDMORE = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK), int(zmq.SNDMORE)

_send = zmq.backend.Socket.send
"""pyzmq's own multipart calls spend more on their enums and checks than on the message."""


def prepare_folder(files: Sequence[str]) -> None:
    """The protocol has no authentication, so the folder is all that guards it. Binding replaces any file."""
    folder = Path(files[0]).parent
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        found = folder.lstat()
        if stat.S_ISLNK(found.st_mode) or found.st_uid != os.geteuid():
            raise SetupError(f"The folder of its sockets, {folder}, is a link or belongs to another user")
        for file in map(Path, files):
            if os.path.lexists(file) and not stat.S_ISSOCK(file.lstat().st_mode):
                raise SetupError(f"{file} is in the way of its socket")
    except OSError as error:
        raise SetupError(f"The folder of its sockets, {folder}, cannot be used: {error.strerror}") from None


class Socket:
    def __init__(self, socket: zmq.Socket[bytes], receive: Callable[[list[bytes]], None]) -> None:
        socket.linger = LINGER_MS
        socket.hwm = QUEUED_MESSAGES
        self.raw = socket
        self._receive = receive
        self._loop = asyncio.get_running_loop()
        self._descriptor = socket.fileno()
        self._loop.add_reader(self._descriptor, self.drain)
        self._loop.call_soon(self.drain)

    def send(self, frames: Sequence[Buffer]) -> None:
        try:
            for frame in frames[:-1]:
                _send(self.raw, frame, NOBLOCK | SNDMORE, False)
            _send(self.raw, frames[-1], NOBLOCK, False)
        finally:
            # The descriptor signals edges only, and sending may have taken one.
            self._loop.call_soon(self._drain_if_readable)

    def _drain_if_readable(self) -> None:
        if not self.raw.closed and self.raw.get(EVENTS) & READABLE:  # type: ignore[operator]
            self.drain()

    def drain(self) -> None:
        socket = self.raw
        for _ in range(MESSAGES_AT_ONCE):
            try:
                frames = [(frame := socket.recv(NOBLOCK, False)).bytes]
            except zmq.ZMQError:  # None is left, or it is closed.
                return
            while frame.more:
                frames.append((frame := socket.recv(NOBLOCK, False)).bytes)
            try:
                self._receive(frames)
            except Exception:
                log.exception("A ZMQ message could not be handled")
        self._loop.call_soon(self.drain)

    def close(self) -> None:
        self._loop.remove_reader(self._descriptor)
        self.raw.close()
