"""Shared memory as a worker sees it: a segment is a file in /dev/shm that holds a tensor's bytes."""

import mmap
import os
import stat
from contextlib import suppress
from pathlib import Path

from herder.core.errors import Unavailable
from herder.wire.tensors import BadTensor, Buffer

SHM_FOLDER = Path("/dev/shm")
PREFIX = "herder-tensor-"
READABLE_PREFIXES = (PREFIX, "smg-")
"""Reading a segment deletes it, so no other program's file counts as one."""


class TransferFailed(Unavailable):
    """A tensor that was sent by reference could not be had. It could still be sent inline."""


def namespace_id(folder: Path = SHM_FOLDER) -> str:
    """Equal for two processes exactly if they see the same files; empty if unknown."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}:{folder.stat().st_dev}"
    except OSError:
        return ""


def take_segment(name: str, offset: int, size: int, folder: Path = SHM_FOLDER) -> Buffer:
    """Deletes the segment. Its bytes are mapped, so a tensor that nobody looks at costs nothing."""
    name = name.removeprefix("/")
    if not name.startswith(READABLE_PREFIXES) or "/" in name or "\0" in name:
        raise BadTensor(f"{name[:80]!r} is not the name of a shared-memory segment")
    path = folder / name
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise BadTensor(f"The shared-memory segment {name} is not a regular file")
            with suppress(OSError):
                path.unlink()
            if offset + size > status.st_size:
                raise BadTensor(f"The shared-memory segment {name} is shorter than its tensor")
            if not size:
                return b""
            return memoryview(mmap.mmap(descriptor, offset + size, access=mmap.ACCESS_COPY))[offset:]
        finally:
            os.close(descriptor)
    except OSError as error:
        raise TransferFailed(f"The shared-memory segment cannot be read: {error.strerror}") from None
