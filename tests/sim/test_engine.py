import pytest
from hypothesis import given
from hypothesis import strategies as st

from herder.core.cache_events import BlocksRemoved, BlocksStored
from herder.core.prompt import pack_ids
from herder.sim.engine import EngineModel, SimEngine
from herder.sim.load.clock import VirtualClock


class Rig:
    def __init__(self, clock=None, **model):
        self.clock = clock or VirtualClock()
        self.batches = []
        self.engine = SimEngine(self.clock, EngineModel(**{"block_size": 4, **model}), self.batches.append)
        self.times = {}

    def submit(self, ids, output_tokens=1):
        def note(generation):
            self.times.setdefault(generation, []).append(self.clock.time())

        return self.engine.submit(pack_ids(ids), output_tokens, note)

    def settle(self):
        self.clock.run_until(self.clock.time() + 100)

    def run(self, ids):
        generation = self.submit(ids)
        self.settle()
        return generation


def test_prompts_are_prefilled_in_order_and_only_their_uncached_part():
    rig = Rig(prefill_rate=100)
    first, second = rig.submit(range(50)), rig.submit([*range(40), *range(100, 120)])
    assert rig.engine.load().num_waiting_uncached_tokens == 60
    rig.settle()
    assert (first.cached_tokens, second.cached_tokens) == (0, 40)
    assert rig.times[first] + rig.times[second] == pytest.approx([0.5, 0.7])


def test_the_last_token_of_a_prompt_is_never_a_hit():
    rig = Rig()
    rig.run(range(9))
    assert (rig.run(range(8)).cached_tokens, rig.run(range(9)).cached_tokens) == (4, 8)


def test_steps_slow_with_the_batch():
    rig = Rig(step=0.008, slowdown=16)
    generations = [rig.submit([n], 4) for n in range(8)]
    rig.settle()
    times = rig.times[generations[0]]
    assert times[3] - times[2] == pytest.approx(0.012)


def test_a_prefill_drags_on_decoding():
    rig = Rig(prefill_rate=1000, step=0.01, prefill_drag=2)
    decoding = rig.submit([1], 3)
    rig.submit(range(1000))
    rig.settle()
    assert rig.times[decoding] == pytest.approx([0.001, 0.031, 0.061])


def test_warm_up_speeds_prefill_until_it_ends_and_can_start_again():
    rig = Rig(prefill_rate=100, warm_up=1, warm_up_speedup=6)
    assert rig.times[rig.run(range(700))] == pytest.approx([2])
    rig.engine.warm_up()
    assert rig.times[rig.run(range(1000, 1060))] == pytest.approx([100.1])


def test_late_timers_do_not_slow_the_pace():
    class LateClock(VirtualClock):
        def call_later(self, delay, callback):
            return super().call_later(delay + 0.002, callback)

    rig = Rig(LateClock(), step=0.015)
    generation = rig.submit([1], 101)
    rig.settle()
    assert rig.times[generation][-1] == pytest.approx(1.5, abs=0.005)
    assert rig.engine.totals.lost_seconds == 0


def test_the_least_recent_prompt_is_evicted_from_its_end():
    rig = Rig(cache_blocks=4)
    for ids in (range(9), range(100, 109), range(9), range(200, 205)):
        rig.run(ids)
    assert (rig.run(range(9)).cached_tokens, rig.run(range(100, 109)).cached_tokens) == (8, 4)


@pytest.mark.parametrize("waits", [False, True])
def test_a_running_request_pins_its_blocks(waits):
    rig = Rig(cache_blocks=2, step=1, wait_for_blocks=waits)
    rig.submit(range(9), 4)
    other = rig.submit(range(100, 109))
    rig.settle()
    assert rig.times[other] == [3 if waits else 0]
    assert rig.run(range(9)).cached_tokens == (0 if waits else 8)


def test_max_running_queues_the_rest():
    rig = Rig(step=1, max_running=1)
    generations = [rig.submit([n], 2) for n in range(3)]
    rig.settle()
    assert [rig.times[each] for each in generations] == [[0, 1], [1, 2], [2, 3]]


def test_aborting_a_prefill_lets_the_next_start_and_flush_waits_for_it():
    rig = Rig(prefill_rate=10)
    long, short = rig.submit(range(1000)), rig.submit(range(10))
    rig.engine.abort(long)
    assert not rig.engine.flush()
    rig.settle()
    assert rig.times == {short: [1]}
    assert rig.engine.flush()
    assert rig.run(range(10)).cached_tokens == 0


requests = st.tuples(
    st.lists(st.integers(0, 1), min_size=1, max_size=14),
    st.integers(1, 4),
    st.floats(0, 2),
    st.none() | st.floats(0, 1),
)


@given(st.lists(requests, max_size=12), st.integers(0, 8), st.booleans())
def test_events_mirror_the_cache_and_nothing_stays_pinned(requests, capacity, waits):
    rig = Rig(block_size=2, cache_blocks=capacity, prefill_rate=20, step=0.2, wait_for_blocks=waits)
    staying = []

    def arrive(ids, output_tokens, patience):
        generation = rig.submit(ids, output_tokens)
        if patience is None:
            staying.append(generation)
        else:
            rig.clock.call_later(patience, lambda: rig.engine.abort(generation))

    for ids, output_tokens, start, patience in requests:
        rig.clock.call_later(start, lambda request=(ids, output_tokens, patience): arrive(*request))
    rig.settle()

    mirror = set()
    for number, batch in enumerate(rig.batches):
        assert batch.sequence == number
        for event in batch.events:
            if isinstance(event, BlocksStored):
                assert event.parent is None or event.parent in mirror
                assert mirror.isdisjoint(event.blocks)
                mirror.update(event.blocks)
            elif isinstance(event, BlocksRemoved):
                assert mirror.issuperset(event.blocks)
                mirror.difference_update(event.blocks)
        assert len(mirror) <= capacity
    cache = rig.engine.cache
    assert len(mirror) == len(cache)
    assert all(block in cache for block in mirror)
    assert (cache.pinned, rig.engine.load().num_total_reqs) == (0, 0)
    assert all(len(rig.times[each]) == each.output_tokens for each in staying)
