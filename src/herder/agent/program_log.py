"""Passes a stdio server's standard error to the log."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

log = logging.getLogger(__name__)

MAX_LINE_BYTES = 2000
READ_BYTES = 4096
MAX_LAST_READS = 16
"""Enough for a full pipe."""


@contextmanager
def program_log(server: str, was_called: Callable[[], bool]) -> Iterator[TextIO]:
    """Gives the file for the program to write to. Once it was called, its lines may quote a model."""
    loop = asyncio.get_running_loop()
    reading, writing = os.pipe()
    unfinished = b""

    def note(line: bytes) -> None:
        if text := line[:MAX_LINE_BYTES].decode(errors="replace").rstrip():
            level = logging.DEBUG if was_called() else logging.INFO
            log.log(level, "the MCP server %r says: %s", server, text)

    def read() -> None:
        nonlocal unfinished
        try:
            *lines, rest = (unfinished + os.read(reading, READ_BYTES)).split(b"\n")
        except BlockingIOError:
            return
        unfinished = rest[:MAX_LINE_BYTES]
        for line in lines:
            note(line)

    # While this end is open too, the pipe never reads as ended, which would spin the loop.
    with os.fdopen(writing, "w") as file:
        try:
            os.set_blocking(reading, False)
            loop.add_reader(reading, read)
            yield file
        finally:
            loop.remove_reader(reading)
            for _ in range(MAX_LAST_READS):
                read()
            note(unfinished)
            os.close(reading)
