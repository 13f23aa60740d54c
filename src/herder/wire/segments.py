"""The gateway's files in /dev/shm.

A worker deletes the file that it reads, so each reader gets a name of its own. A tensor that comes again
is kept for a while under one more name, and then costs a hard link. The gateway holds a lock on each of its
files, which the kernel drops however the process ends: a file that can be locked is an orphan, in whatever
PID namespace its owner ran.
"""

import errno
import fcntl
import os
import threading
import time
import uuid
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from herder.wire.shm import PREFIX
from herder.wire.tensors import Buffer

MAX_KEPT = 128
MAX_REMEMBERED = 4096


@dataclass(eq=False, slots=True)
class Segment:
    path: Path
    descriptor: int
    size: int

    def remove(self) -> None:
        """Freeing the pages takes milliseconds: call it off the loop."""
        with suppress(OSError):
            self.path.unlink()
        os.close(self.descriptor)


class Segments:
    """Its methods block, and are safe to call from several threads."""

    def __init__(self, folder: Path, cache_bytes: int, cache_secs: float) -> None:
        self._folder = folder
        self._cache_bytes = cache_bytes if cache_secs else 0
        self._cache_secs = cache_secs
        self._seen: dict[int, None] = {}
        self._kept: dict[Hashable, tuple[Segment, float]] = {}
        """With the time of the last use, and in that order."""
        self._lock = threading.Lock()

    @property
    def keeps_any(self) -> bool:
        return bool(self._kept)

    def offer(self, identity: Hashable, parts: Callable[[], Sequence[Buffer]]) -> Segment:
        """`parts` is not called for a tensor that is kept. Raises `OSError`, and then leaves nothing."""
        with self._lock:
            if entry := self._kept.get(identity):
                with suppress(OSError):
                    segment = self._link(entry[0])
                    self._kept[identity] = self._kept.pop(identity)[0], time.monotonic()
                    return segment
                self._kept.pop(identity)[0].remove()
        content = parts()
        try:
            segment = self._write(content)
        except OSError as error:
            if error.errno != errno.ENOSPC or not self._kept:
                raise
            self.forget(0)
            segment = self._write(content)
        with self._lock, suppress(OSError):
            self._keep_if_repeated(identity, segment)
        return segment

    def forget(self, idle_secs: float | None = None) -> None:
        """Drops what has not been used for that long, by default the cache's time."""
        limit = time.monotonic() - (self._cache_secs if idle_secs is None else idle_secs)
        with self._lock:
            for identity in [identity for identity, (_, used) in self._kept.items() if used <= limit]:
                self._kept.pop(identity)[0].remove()

    def sweep(self) -> None:
        """Removes the files of gateways that have died."""
        for path in self._folder.glob(f"{PREFIX}*"):
            with suppress(OSError):
                descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()
                finally:
                    os.close(descriptor)

    def _keep_if_repeated(self, identity: Hashable, segment: Segment) -> None:
        if hash(identity) not in self._seen:
            self._seen[hash(identity)] = None
            if len(self._seen) > MAX_REMEMBERED:
                del self._seen[next(iter(self._seen))]
        elif 0 < segment.size <= self._cache_bytes and identity not in self._kept:
            kept = self._kept
            kept[identity] = self._link(segment), time.monotonic()
            while len(kept) > MAX_KEPT or sum(each.size for each, _ in kept.values()) > self._cache_bytes:
                kept.pop(next(iter(kept)))[0].remove()

    def _write(self, parts: Sequence[Buffer]) -> Segment:
        path = self._new_path()
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        segment = Segment(path, descriptor, sum(map(len, parts)))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.stat()  # Another gateway's sweep may have come before the lock.
            for part in parts:
                rest = memoryview(part)
                while rest:
                    rest = rest[os.write(descriptor, rest) :]
        except BaseException:
            segment.remove()
            raise
        return segment

    def _link(self, source: Segment) -> Segment:
        """The copy of the descriptor shares its lock."""
        segment = Segment(self._new_path(), os.dup(source.descriptor), source.size)
        try:
            os.link(source.path, segment.path)
        except OSError:
            segment.remove()
            raise
        return segment

    def _new_path(self) -> Path:
        return self._folder / f"{PREFIX}{uuid.uuid4().hex}"
