"""Who holds each block of the KV cache, and which prefixes the blocks contain."""

from collections import OrderedDict
from dataclasses import dataclass

import msgspec
from blake3 import blake3

from herder.core.cache_events import BlocksRemoved, BlocksStored, CacheCleared, CacheEvent
from herder.worker.sequence import Sequence


@dataclass(frozen=True, slots=True)
class CachedBlock:
    index: int
    description: BlocksStored


def public_id(key: bytes) -> int:
    return int.from_bytes(key[:8], "little", signed=True)


class BlockPool:
    """Cached blocks form a tree, from which only leaves are evicted.

    That holds because a sequence that holds a block also holds all the blocks before it, and lets go of
    them last to first.
    """

    def __init__(self, size: int, block_size: int, caching: bool = True) -> None:
        self.size = size
        self.block_size = block_size
        self.caching = caching
        self._holders = [0] * size
        # A stack, so that a lightly used engine keeps touching the same few pages.
        self._empty = list(reversed(range(size)))
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._cached: dict[bytes, CachedBlock] = {}
        self._keys: dict[int, bytes] = {}
        self._events: list[CacheEvent] = []

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def used(self) -> int:
        return self.size - self.free

    def keys(self, sequence: Sequence) -> list[bytes]:
        """One for each full block, covering everything up to its end. A collision would serve one
        user's context to another, hence a cryptographic hash."""
        keys, size = sequence.block_keys, self.block_size
        if self.caching:
            for start in range(len(keys) * size, len(sequence.ids) - size + 1, size):
                parent = keys[-1] if keys else bytes(16)
                content = sequence.ids[start : start + size].tobytes()
                if identities := sequence.media_identities(start, start + size):
                    content += msgspec.msgpack.encode(identities)
                keys.append(blake3(parent + content).digest(16))
        return keys

    def find_prefix(self, sequence: Sequence) -> list[int]:
        blocks = []
        for key in self.keys(sequence)[: sequence.reusable // self.block_size]:
            if (cached := self._cached.get(key)) is None:
                break
            blocks.append(cached.index)
        return blocks

    def admit(self, sequence: Sequence, prefix: list[int]) -> bool:
        """Gives a sequence that holds nothing its cached prefix and room for the rest, or nothing."""
        shared = sum(self._holders[block] > 0 for block in prefix)
        if self._missing(sequence) - shared > self.free:
            return False
        sequence.blocks = self.share(prefix)
        sequence.computed = len(prefix) * self.block_size
        return self.grow(sequence)

    def grow(self, sequence: Sequence) -> bool:
        missing = self._missing(sequence)
        if missing + self._shares_tail(sequence) > self.free:
            return False
        sequence.blocks += [self._hold(self._take()) for _ in range(missing)]
        return True

    def unshare_tail(self, sequence: Sequence) -> tuple[int, int] | None:
        """Gives a beam its own copy of the part-filled block that it is about to write to."""
        if not self._shares_tail(sequence):
            return None
        position = sequence.computed // self.block_size
        shared, sequence.blocks[position] = sequence.blocks[position], self._hold(self._take())
        self._drop(shared)
        return shared, sequence.blocks[position]

    def advance(self, sequence: Sequence, computed: int) -> None:
        """Records a step's progress, and offers the blocks that it filled to other sequences."""
        filled = range(sequence.computed // self.block_size, computed // self.block_size)
        sequence.computed = computed
        if self.caching:
            for position in filled:
                self._store(sequence, position)

    def release(self, sequence: Sequence) -> None:
        self.let_go(sequence.blocks)
        sequence.blocks = []
        sequence.computed = 0

    def share(self, blocks: list[int]) -> list[int]:
        return [self._hold(block) for block in blocks]

    def let_go(self, blocks: list[int]) -> None:
        for block in reversed(blocks):
            self._drop(block)

    def flush(self) -> bool:
        if self.used:
            return False
        self._empty += self._evictable
        self._evictable.clear()
        self._cached.clear()
        self._keys.clear()
        self._events.append(CacheCleared())
        return True

    def take_events(self) -> list[CacheEvent]:
        events, self._events = self._events, []
        return events

    def snapshot(self) -> list[BlocksStored]:
        """Every cached block, parents before children."""
        return [cached.description for cached in self._cached.values()]

    def _shares_tail(self, sequence: Sequence) -> bool:
        position, filled = divmod(sequence.computed, self.block_size)
        return bool(filled and sequence.params.beams and self._holders[sequence.blocks[position]] > 1)

    def _missing(self, sequence: Sequence) -> int:
        return -(-len(sequence.ids) // self.block_size) - len(sequence.blocks)

    def _store(self, sequence: Sequence, position: int) -> None:
        keys, block, size = self.keys(sequence), sequence.blocks[position], self.block_size
        key = keys[position]
        if twin := self._cached.get(key):
            sequence.blocks[position] = self._hold(twin.index)
            self._drop(block)
            return
        parent = public_id(keys[position - 1]) if position else None
        tokens = sequence.ids[position * size : (position + 1) * size]
        media = sequence.media_identities(position * size, (position + 1) * size)
        description = BlocksStored(parent, (public_id(key),), tokens, size, (media,) if media else ())
        self._cached[key] = CachedBlock(block, description)
        self._keys[block] = key
        self._events.append(description)

    def _take(self) -> int:
        if self._empty:
            return self._empty.pop()
        block, _ = self._evictable.popitem(last=False)
        evicted = self._cached.pop(self._keys.pop(block))
        self._events.append(BlocksRemoved(evicted.description.blocks))
        return block

    def _hold(self, block: int) -> int:
        self._holders[block] += 1
        self._evictable.pop(block, None)
        return block

    def _drop(self, block: int) -> None:
        self._holders[block] -= 1
        if self._holders[block]:
            return
        if block in self._keys:
            self._evictable[block] = None
        else:
            self._empty.append(block)
