"""The `SubscribeKvEvents` stream."""

import asyncio
import time
from typing import Any

import grpc
from smg_grpc_proto.generated import common_pb2 as pb

from herder.core.cache_events import BlocksRemoved, BlocksStored, CacheBatch
from herder.sim.backend import Backend

BACKLOG = 10_000


async def publish(backend: Backend, start: int, context: Any) -> None:
    if not backend.spec.kv_events:
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "KV cache events not enabled")
    if start:
        await context.abort(grpc.StatusCode.OUT_OF_RANGE, "No history is kept; resubscribe with zero")
    batches: asyncio.Queue[CacheBatch] = asyncio.Queue()

    def enqueue(batch: CacheBatch) -> None:
        # A subscriber that falls this far behind sees a gap, as with the engine's ZMQ socket.
        if batches.qsize() < BACKLOG:
            batches.put_nowait(batch)

    backend.subscribers.add(enqueue)
    try:
        await context.send_initial_metadata(())
        while True:
            batch = await batches.get()
            await backend.awake.wait()
            await context.write(_encode(batch))
    finally:
        backend.subscribers.discard(enqueue)


def _encode(batch: CacheBatch) -> pb.KvEventBatch:
    message = pb.KvEventBatch(sequence_number=batch.sequence, timestamp=time.time(), dp_rank=batch.dp_rank)
    for number, event in enumerate(batch.events):
        encoded = message.events.add(event_id=2 * batch.sequence + number + 1)
        if isinstance(event, BlocksStored):
            size = event.block_size
            if event.parent is not None:
                encoded.stored.parent_block_hash = _signed(event.parent)
            for position, block in enumerate(event.blocks):
                ids = event.token_ids[position * size : (position + 1) * size]
                encoded.stored.blocks.add(block_hash=_signed(block), token_ids=ids, block_size=size)
        elif isinstance(event, BlocksRemoved):
            encoded.removed.block_hashes.extend(map(_signed, event.blocks))
        else:
            encoded.cleared.SetInParent()
    return message


def _signed(block: int) -> int:
    return block - (block >> 63 << 64)
