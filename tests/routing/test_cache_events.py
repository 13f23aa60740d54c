import pytest

from herder.core.cache_events import BlocksRemoved, BlocksStored, CacheCleared
from herder.core.prompt import pack_ids
from tests.routing.rig import Rig, stored, tokens

A, B, C = (tokens(seed, 160) for seed in "ABC")


@pytest.fixture
def rig():
    return Rig(1, events=True)


@pytest.fixture
def worker(rig):
    return rig.workers[0]


def test_a_restart_in_place_voids_the_old_blocks(rig, worker):
    # Field case 29: batches 0 to 40, then 0 again.
    rig.publish(worker, 0, stored(A))
    for sequence in range(1, 41):
        rig.publish(worker, sequence)
    assert rig.credited(A) == [160]
    rig.publish(worker, 0, stored(B))
    assert (rig.credited(A), rig.credited(B)) == ([0], [160])


def test_a_gap_voids_what_came_before_it(rig, worker):
    # Field case 29: batches 0, 1 and 5.
    rig.publish(worker, 0, stored(A))
    rig.publish(worker, 1, stored(B))
    rig.publish(worker, 5, stored(C))
    assert [rig.credited(ids) for ids in (A, B, C)] == [[0], [0], [160]]


def test_a_restart_after_a_single_batch_is_seen(rig, worker):
    rig.publish(worker, 0, stored(A))
    rig.publish(worker, 0, stored(B))
    assert (rig.credited(A), rig.credited(B)) == ([0], [160])


def test_a_batch_that_comes_twice_counts_once(rig, worker):
    rig.publish(worker, 7, stored(A))
    rig.publish(worker, 7, stored(A))
    assert rig.credited(A) == [160]
    rig.publish(worker, 8, BlocksRemoved(stored(A).blocks[5:]))
    assert rig.credited(A) == [80]


def test_ranks_number_their_batches_and_restart_apart(rig, worker):
    rig.publish(worker, 10, stored(A), dp_rank=0)
    rig.publish(worker, 3, stored(B), dp_rank=1)
    rig.publish(worker, 11, dp_rank=0)
    assert (rig.credited(A), rig.credited(B)) == ([160], [160])
    rig.publish(worker, 0, dp_rank=1)
    assert (rig.credited(A), rig.credited(B)) == ([160], [0])


def test_a_snapshot_replaces_the_state_at_any_number(rig, worker):
    rig.publish(worker, 3, stored(A))
    rig.publish(worker, 90, CacheCleared(), stored(B), snapshot=True)
    rig.publish(worker, 90, stored(C), snapshot=True)
    rig.publish(worker, 91)
    assert [rig.credited(ids) for ids in (A, B, C)] == [[0], [160], [160]]


@pytest.mark.parametrize("size", [1, 24, 64])
def test_the_block_size_is_that_of_the_events(rig, worker, size):
    rig.publish(worker, 0, stored(A, size=size))
    assert rig.credited(A[:150] + B) == [150 // size * size]


def test_malformed_events_change_nothing(rig, worker):
    rig.publish(worker, 0, stored(A))
    empty = BlocksStored(None, [1], pack_ids(), 16)
    rig.publish(worker, 1, empty, BlocksStored(None, [2], pack_ids(B), 0), BlocksRemoved([3, 4]))
    assert (rig.credited(A), rig.credited(B)) == ([160], [0])


def test_blocks_count_from_routing_until_their_events_are_overdue(rig, worker):
    rig.publish(worker, 0)
    lease = rig.lease(A)
    rig.now += 100
    assert rig.credited(A[:80]) == [80]
    lease = rig.lease(B)
    lease.prefilled(0)
    rig.now += 5
    assert rig.credited(B) == [0]
    assert rig.last.index == "exact"


def test_a_failed_request_does_not_take_a_waiting_ones_blocks_with_it(rig, worker):
    rig.publish(worker, 0)
    rig.lease(A)
    rig.lease(A + B).release()
    assert rig.credited(A + B) == [160]


def test_a_worker_that_has_sent_no_events_is_estimated(rig):
    rig.serve(A)
    assert rig.credited(A) == [160]
    assert rig.last.index == "approximate"


@pytest.mark.parametrize("events", [True, False])
def test_a_lost_cache_voids_open_requests_too(events):
    rig = Rig(1, events=events)
    rig.publish(rig.workers[0], 0, stored(A))
    lease = rig.lease(B)
    rig.router.cache_lost(rig.workers[0])
    assert (rig.credited(A), rig.credited(B)) == ([0], [0])
    lease.release()


def test_blocks_under_a_prefix_from_before_the_subscription_are_indexed(rig, worker):
    lease = rig.lease(A + B)
    rig.publish(worker, 500, stored(A + B, start=10))
    lease.prefilled(160)
    rig.now += 5
    assert (rig.credited(A + B), rig.credited(A + C)) == ([320], [160])
    rig.publish(worker, 501, stored(A + C, start=10))
    assert rig.credited(A + C) == [320]


def test_an_unreported_prefix_goes_when_the_worker_misses_it(rig, worker):
    lease = rig.lease(A + B)
    rig.publish(worker, 500, stored(A + B, start=10))
    lease.prefilled(160)
    rig.now += 5
    rig.serve(A[:80] + C, cached=0)
    assert rig.credited(A + B) == [0]


def test_blocks_of_unknown_ancestry_are_not_taken_for_a_prompts_start(rig, worker):
    rig.publish(worker, 500, stored(A + B, start=10))
    assert (rig.credited(B), rig.credited(A + B)) == ([0], [0])


def test_an_adapter_and_its_base_model_share_no_blocks():
    rig = Rig(1, events=True, models=("base", "adapter"))
    rig.serve(A, model="adapter")
    rig.publish(rig.workers[0], 0, stored(A))
    assert (rig.credited(A, model="adapter"), rig.credited(A)) == ([160], [0])
    rig.publish(rig.workers[0], 1, BlocksRemoved(stored(A).blocks[5:]))
    assert rig.credited(A, model="adapter") == [80]


def test_a_cache_past_its_share_of_memory_is_estimated():
    rig = Rig(1, events=True, max_tree_size=400)
    for sequence, ids in enumerate((A, B, C)):
        rig.publish(rig.workers[0], sequence, stored(ids))
    rig.serve(A)
    assert rig.credited(A) == [160]
    assert rig.last.index == "approximate"
