"""The gateway's memory that workers pull from, in slots of one size."""

import ctypes
import mmap
import secrets
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from herder.wire.descriptor import EPOCH_SHIFT, STAMP, STAMP_BYTES
from herder.wire.nixl import address_of
from herder.wire.tensors import Buffer

MAX_ARENA_BYTES = 8 * 2**30
NO_STAMP = STAMP.pack(0)


@dataclass(eq=False, slots=True, kw_only=True)
class Slot:
    key: int
    generation: int
    offset: int
    size: int
    """Of the tensor alone."""
    expires: float | None = None
    """None while it is being filled."""
    read: bool = False


class Slots:
    """Safe to use from several threads."""

    def __init__(self, count: int, slot_bytes: int, ttl: float) -> None:
        count = min(count, MAX_ARENA_BYTES // slot_bytes)
        self.memory = mmap.mmap(-1, count * slot_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.address = address_of(self.memory)
        self._slot_bytes = slot_bytes
        self._ttl = ttl
        self._free = deque(range(0, count * slot_bytes, slot_bytes))
        self._leased: dict[int, Slot] = {}
        self._generation = secrets.randbits(63 - EPOCH_SHIFT) << EPOCH_SHIFT
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._leased)

    def fill(self, parts: Sequence[Buffer]) -> Slot | None:
        """None if the tensor is too large, or no slot is free. It copies: call it off the loop."""
        size = sum(map(len, parts))
        with self._lock:
            if size + STAMP_BYTES > self._slot_bytes or not self._free:
                return None
            self._generation += 1
            offset = self._free.popleft()
            slot = Slot(key=secrets.randbits(63), generation=self._generation, offset=offset, size=size)
            self._leased[slot.key] = slot
        stamp = STAMP.pack(slot.generation)
        for part in (stamp, *parts, stamp):
            _copy(part, self.address + offset)
            offset += len(part)
        slot.expires = time.monotonic() + self._ttl
        return slot

    def notified(self, key: int) -> None:
        if slot := self._leased.get(key):
            slot.read = True
            self.free(slot)

    def expire(self) -> None:
        now = time.monotonic()
        for slot in list(self._leased.values()):
            if slot.expires is not None and slot.expires <= now:
                self.free(slot)

    def free(self, slot: Slot) -> None:
        """A read that is still under way finds the stamps gone, and its slot is the last to be reused.
        One that has been read is the first, so that few pages are ever touched."""
        with self._lock:
            if self._leased.pop(slot.key, None):
                for offset in (slot.offset + STAMP.size + slot.size, slot.offset):
                    self.memory[offset : offset + STAMP.size] = NO_STAMP
                (self._free.appendleft if slot.read else self._free.append)(slot.offset)


def _copy(part: Buffer, address: int) -> None:
    """Unlike a slice assignment, `memmove` lets the event loop's thread run meanwhile."""
    import numpy as np

    ctypes.memmove(address, np.frombuffer(part, np.uint8).ctypes.data, len(part))
