"""Cache events as `KvEventBatch` messages."""

import time
from collections.abc import Iterator

from smg_grpc_proto.generated import common_pb2 as common

from herder.core.cache_events import BlocksRemoved, BlocksStored, CacheBatch


def batch_message(batch: CacheBatch) -> common.KvEventBatch:
    """Joins neighbouring events where it can: a run of stored blocks, or any removals."""
    message = common.KvEventBatch(sequence_number=batch.sequence, timestamp=time.time(), dp_rank=0)
    events = message.events
    for event in batch.events:
        last = events[-1].WhichOneof("data") if events else None
        if isinstance(event, BlocksStored):
            if last != "stored" or events[-1].stored.blocks[-1].block_hash != event.parent:
                events.add(stored=common.KvBlocksStored(parent_block_hash=event.parent))
            (block,) = event.blocks
            extra_keys = [
                common.KvBlockExtraKey(
                    multimodal=common.KvMultimodalKey(identifier=identifier, offset=offset)
                )
                for items in event.media
                for identifier, offset in items
            ]
            events[-1].stored.blocks.add(
                block_hash=block,
                token_ids=event.token_ids,
                block_size=event.block_size,
                extra_keys=extra_keys,
            )
        elif isinstance(event, BlocksRemoved):
            (events[-1] if last == "removed" else events.add()).removed.block_hashes.extend(event.blocks)
        else:
            events.add(cleared=common.KvCacheCleared())
    return message


def snapshot_messages(batches: list[CacheBatch]) -> Iterator[common.KvEventBatch]:
    blocks = sum(len(batch.events) for batch in batches) - 1
    for index, batch in enumerate(batches):
        message = batch_message(batch)
        message.snapshot.CopyFrom(common.KvSnapshotChunk(index=index, count=len(batches), blocks=blocks))
        yield message
