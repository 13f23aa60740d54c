import grpc
import pytest
from smg_grpc_proto.generated import common_pb2 as common

from herder.worker import cache_feed
from tests.worker.client import failure, start
from tests.worker.models import random_prompt

pytestmark = pytest.mark.slow


class Mirror:
    """Knows the cache from the stream alone."""

    def __init__(self, worker):
        self.call = worker.stub.SubscribeKvEvents(common.SubscribeKvEventsRequest(), timeout=200)
        self.prefixes = {}
        self.batches = []

    async def read_until(self, number):
        while not self.batches or self.batches[-1].sequence_number < number:
            batch = await self.call.read()
            assert not self.batches or batch.sequence_number == self.batches[-1].sequence_number + 1
            self.batches.append(batch)
            for event in batch.events:
                self.apply(event)

    def apply(self, event):
        if event.HasField("cleared"):
            self.prefixes.clear()
        for block in event.removed.block_hashes:
            del self.prefixes[block]
        stored = event.stored
        prefix = self.prefixes[stored.parent_block_hash] if stored.HasField("parent_block_hash") else []
        for block in stored.blocks:
            assert block.block_size == len(block.token_ids) == 4
            self.prefixes[block.block_hash] = prefix = prefix + list(block.token_ids)

    def predict(self, prompt):
        return max(
            (len(each) for each in self.prefixes.values() if prompt[:-1][: len(each)] == each), default=0
        )


async def test_events_predict_cache_hits_for_early_and_late_subscribers(tiny, monkeypatch):
    monkeypatch.setattr(cache_feed, "SNAPSHOT_BATCH_BLOCKS", 5)
    prompts = [random_prompt(13, seed % 3) + random_prompt(10, seed % 4) for seed in range(14)]
    async with start(tiny, kv_block_size=4, num_gpu_blocks_override=20) as worker:
        feed, early, hits = worker.engine.feed, Mirror(worker), set()
        await early.call.initial_metadata()
        for prompt in prompts + prompts[::-1]:
            predicted = early.predict(prompt)
            assert (await worker.complete(prompt, max_tokens=3)).cached_tokens == predicted
            hits.add(predicted)
            await early.read_until(feed._published - 1)
        assert len(hits) > 2
        assert any(event.HasField("removed") for batch in early.batches for event in batch.events)
        assert set(early.prefixes) == {each.blocks[0] for each in worker.engine.pool.snapshot()}

        late = Mirror(worker)
        await late.read_until(feed._published - 1)
        assert late.prefixes == early.prefixes
        assert [
            (batch.snapshot.index, batch.snapshot.count, batch.snapshot.blocks) for batch in late.batches
        ] == [(index, 4, len(early.prefixes)) for index in range(4)]

        await worker.stub.FlushCache(common.FlushCacheRequest())
        for mirror in (early, late):
            await mirror.read_until(feed._published - 1)
            assert not mirror.prefixes


async def test_a_subscriber_that_falls_behind_is_told(worker, monkeypatch):
    monkeypatch.setattr(cache_feed, "MAX_BACKLOG", 2)
    mirror = Mirror(worker)
    await mirror.call.initial_metadata()
    for _ in range(3):
        worker.engine.flush()
    assert (await failure(mirror.read_until(2))).code() == grpc.StatusCode.DATA_LOSS


async def test_a_subscription_cannot_resume(worker):
    call = worker.stub.SubscribeKvEvents(common.SubscribeKvEventsRequest(start_sequence_number=3))
    assert (await failure(call.read())).code() == grpc.StatusCode.OUT_OF_RANGE


async def test_no_prefix_cache_means_no_events(tiny):
    async with start(tiny, no_enable_prefix_caching=True) as worker:
        assert (await failure(Mirror(worker).call.read())).code() == grpc.StatusCode.UNIMPLEMENTED
        assert [(await worker.complete(random_prompt(40))).cached_tokens for _ in range(2)] == [0, 0]
