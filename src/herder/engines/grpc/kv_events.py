"""The KV events that the engines' gRPC services share."""

from smg_grpc_proto.generated import common_pb2 as pb

from herder.core.cache_events import BlocksRemoved, BlocksStored, CacheBatch, CacheCleared, CacheEvent
from herder.core.prompt import pack_ids

ON_DEVICE = (pb.KV_CACHE_TIER_UNSPECIFIED, pb.KV_CACHE_TIER_DEVICE)


def read_cache_batch(message: bytes) -> CacheBatch | None:
    """None for a batch that only reports load, which repeats the last sequence number."""
    batch = pb.KvEventBatch.FromString(message)
    if batch.load.load_only:
        return None
    snapshot = batch.HasField("snapshot")
    events: list[CacheEvent] = [CacheCleared()] if snapshot and batch.snapshot.index == 0 else []
    for event in batch.events:
        kind = event.WhichOneof("data")
        if kind == "stored" and _indexed(event.stored) and event.stored.blocks:
            events.append(_stored(event.stored))
        elif kind == "removed" and _indexed(event.removed):
            events.append(BlocksRemoved(event.removed.block_hashes[:]))
        elif kind == "cleared":
            events.append(CacheCleared())
    return CacheBatch(batch.sequence_number, events, batch.dp_rank, snapshot)


def _indexed(event: pb.KvBlocksStored | pb.KvBlocksRemoved) -> bool:
    """Offloaded copies and a hybrid model's further groups repeat the ids of the blocks that count."""
    return event.tier in ON_DEVICE and event.group_idx == 0


def _stored(event: pb.KvBlocksStored) -> BlocksStored:
    hashes: list[int] = []
    ids: list[int] = []
    for block in event.blocks:
        hashes.append(block.block_hash)
        ids += block.token_ids[:]
    parent = event.parent_block_hash if event.HasField("parent_block_hash") else None
    return BlocksStored(parent, hashes, pack_ids(ids), event.blocks[0].block_size or len(ids) // len(hashes))
