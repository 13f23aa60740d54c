"""The `SubscribeKvEvents` stream."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import count
from typing import Any, TypeAlias

import grpc
from smg_grpc_proto.generated import common_pb2 as pb

from herder.core.cache_events import BlocksRemoved, BlocksStored, CacheBatch
from herder.sim.backend import Backend

BACKLOG = 10_000
LOAD_CHECK_SECONDS = 0.1
HEARTBEAT_SECONDS = 1.0

Report: TypeAlias = Mapping[str, Any]
"""The fields of a `SchedulerLoad`."""
Reporter: TypeAlias = Callable[[int], Report | None]


async def publish(backend: Backend, load_of: Reporter, start: int, context: Any) -> None:
    if not backend.spec.kv_events or backend.spec.role == "encode":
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
        await _relay(backend, load_of, batches, context)
    finally:
        backend.subscribers.discard(enqueue)


async def _relay(
    backend: Backend, load_of: Reporter, batches: asyncio.Queue[CacheBatch], context: Any
) -> None:
    """Each batch carries its rank's load. Between them, one with only the load repeats the last number."""
    pushes = backend.spec.pushes_load
    sent: dict[int, tuple[int, Report | None, float]] = {}
    samples = count(1)

    async def send(batch: CacheBatch, load: Report | None, load_only: bool) -> None:
        message = _encode(batch)
        if load is not None:
            message.load.CopyFrom(_load_record(load, next(samples), load_only))
        sent[batch.dp_rank] = (batch.sequence, load, time.monotonic())
        await context.write(message)

    while True:
        batch = None
        with suppress(TimeoutError):
            async with asyncio.timeout(LOAD_CHECK_SECONDS if pushes and sent else None):
                batch = await batches.get()
        await backend.awake.wait()
        if batch is not None:
            await send(batch, load_of(batch.dp_rank) if pushes else None, load_only=False)
        for rank, (sequence, reported, sent_at) in tuple(sent.items()):
            quiet = time.monotonic() - sent_at
            if reported is not None and (batch is None or quiet >= LOAD_CHECK_SECONDS):
                load = load_of(rank)
                if load != reported or quiet >= HEARTBEAT_SECONDS:
                    await send(CacheBatch(sequence, (), rank), load, load_only=True)


def _load_record(load: Report, sample: int, load_only: bool) -> pb.EngineLoad:
    record = pb.EngineLoad(
        running_requests=load["num_running_reqs"],
        waiting_requests=load["num_waiting_reqs"],
        waiting_uncached_tokens=load.get("num_waiting_uncached_tokens"),
        token_usage=load["token_usage"],
        active_token_usage=load.get("active_token_usage"),
        gen_throughput=load.get("gen_throughput"),
        max_running_requests=load["max_running_requests"],
        sample=sample,
        load_only=load_only,
    )
    if load_only or sample == 1:
        record.cache_hit_rate = load.get("cache_hit_rate", 0)
        record.num_used_tokens = load["num_used_tokens"]
        record.max_total_num_tokens = load["max_total_num_tokens"]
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
