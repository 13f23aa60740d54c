"""A simulated engine's prefix cache: whole blocks, least recently used first out."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

from xxhash import xxh3_64_intdigest

from herder.core.cache_events import BlocksRemoved, BlocksStored, CacheEvent
from herder.core.prompt import TokenIds


class BlockCache:
    def __init__(self, capacity: int, block_size: int) -> None:
        self.capacity = capacity
        self.block_size = block_size
        self._pins: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._pins) + len(self._idle)

    def __contains__(self, block: int) -> bool:
        return block in self._pins or block in self._idle

    @property
    def pinned(self) -> int:
        return len(self._pins)

    def blocks_of(self, ids: TokenIds) -> list[int]:
        """An id for each whole block, which stands for all the tokens up to its end."""
        data = ids.tobytes()
        width = self.block_size * ids.itemsize
        block = 0
        return [
            block := xxh3_64_intdigest(data[end - width : end], block)
            for end in range(width, len(data) + 1, width)
        ]

    def match(self, blocks: Sequence[int]) -> list[int]:
        return list(takewhile(self.__contains__, blocks))

    def has_room(self, blocks: Sequence[int]) -> bool:
        return self.pinned + sum(block not in self._pins for block in blocks) <= self.capacity

    def pin(self, blocks: Sequence[int]) -> None:
        for block in blocks:
            self._idle.pop(block, None)
            self._pins[block] = self._pins.get(block, 0) + 1

    def unpin(self, blocks: Sequence[int]) -> None:
        # The last block goes idle first, so a prompt is evicted from its end and never has holes.
        for block in reversed(blocks):
            self._pins[block] -= 1
            if not self._pins[block]:
                del self._pins[block]
                self._idle[block] = None

    def extend(self, held: list[int], blocks: Sequence[int], ids: TokenIds) -> list[CacheEvent]:
        """Stores and pins as many of the blocks after `held` as fit, and appends them to it."""
        start = len(held)
        fresh = blocks[start : start + self.capacity - self.pinned]
        if not fresh:
            return []
        evicted = [self._idle.popitem(last=False)[0] for _ in range(len(self) + len(fresh) - self.capacity)]
        self.pin(fresh)
        stored = BlocksStored(
            parent=held[-1] if held else None,
            blocks=fresh,
            token_ids=ids[start * self.block_size : (start + len(fresh)) * self.block_size],
            block_size=self.block_size,
        )
        held += fresh
        return [BlocksRemoved(evicted), stored] if evicted else [stored]

    def drop_idle(self) -> None:
        self._idle.clear()
