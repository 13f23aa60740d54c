"""A worker's reports on its KV cache. Block ids are the engine's own, and only link events to each other."""

from collections.abc import Sequence

from msgspec import Struct

from herder.core.prompt import TokenIds


class BlocksStored(Struct, frozen=True):
    parent: int | None
    """The block before the first of these; None at the start of a prompt."""
    blocks: Sequence[int]
    token_ids: TokenIds
    block_size: int
    media: Sequence[Sequence[tuple[str, int]]] = ()
    """Empty, or for each block the items that overlap it: the hash, and the item's offset from the block's
    start, which is negative where the item began in an earlier block."""


class BlocksRemoved(Struct, frozen=True):
    blocks: Sequence[int]


class CacheCleared(Struct, frozen=True):
    pass


CacheEvent = BlocksStored | BlocksRemoved | CacheCleared


class CacheBatch(Struct, frozen=True):
    sequence: int
    """Each rank numbers its batches separately."""
    events: Sequence[CacheEvent]
    dp_rank: int = 0
    snapshot: bool = False
    """Part of the worker's whole state. The first such batch starts with `CacheCleared`, at any number."""
