"""The `SubscribeKvEvents` stream."""

import asyncio
import time
from contextlib import suppress
from typing import Any

import grpc
from smg_grpc_proto.generated import common_pb2 as pb

from herder.core.cache_events import BlocksRemoved, BlocksStored, CacheBatch
from herder.core.capabilities import Load
from herder.sim.backend import Backend

BACKLOG = 10_000
LOAD_CHECK_SECONDS = 0.1
HEARTBEAT_SECONDS = 1.0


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
        await _relay(backend, batches, context)
    finally:
        backend.subscribers.discard(enqueue)


async def _relay(backend: Backend, batches: asyncio.Queue[CacheBatch], context: Any) -> None:
    """Each batch carries the load. Between them, a batch with only the load repeats the last number."""
    last = await batches.get()
    batch: CacheBatch | None = last
    reported, sent_at, sample = None, 0.0, 0
    while True:
        await backend.awake.wait()
        load = backend.load()
        if batch is not None or load != reported or time.monotonic() - sent_at >= HEARTBEAT_SECONDS:
            last = batch or CacheBatch(last.sequence, ())
            reported, sent_at, sample = load, time.monotonic(), sample + 1
            message = _encode(last)
            if backend.spec.pushes_load:
                message.load.CopyFrom(_load_record(load, sample, load_only=batch is None))
            await context.write(message)
        batch = None
        with suppress(TimeoutError):
            async with asyncio.timeout(LOAD_CHECK_SECONDS if backend.spec.pushes_load else None):
                batch = await batches.get()


def _load_record(load: Load, sample: int, load_only: bool) -> pb.EngineLoad:
    record = pb.EngineLoad(
        running_requests=load.num_running_reqs,
        waiting_requests=load.num_waiting_reqs,
        waiting_uncached_tokens=load.num_waiting_uncached_tokens,
        token_usage=load.token_usage,
        gen_throughput=load.gen_throughput,
        max_running_requests=load.max_running_requests,
        sample=sample,
        load_only=load_only,
    )
    if load_only or sample == 1:
        record.cache_hit_rate = load.cache_hit_rate
        record.num_used_tokens = load.num_used_tokens
        record.max_total_num_tokens = load.max_total_num_tokens
    return record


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
