"""The scheduler and block pool, run against a model of the KV cache's memory."""

import asyncio
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from herder.core.cache_events import BlocksRemoved, BlocksStored
from herder.core.prompt import pack_ids
from herder.worker.blocks import BlockPool
from herder.worker.engine import Engine
from herder.worker.scheduler import Scheduler
from herder.worker.sequence import Finish, Sample, SamplingParams, Sequence


def sequence(prompt, max_tokens=1, **params):
    return Sequence(pack_ids(prompt), SamplingParams(max_tokens=max_tokens, **params))


class Rig:
    """Each slot of `memory` holds the whole prefix that was computed into it."""

    def __init__(self, blocks, block_size, max_sequences=8, max_tokens=100, caching=True):
        self.pool = BlockPool(blocks, block_size, caching)
        self.scheduler = Scheduler(self.pool, max_sequences, max_tokens)
        self.memory = {}
        self.announced = {}

    @property
    def open(self):
        return [*self.scheduler.running, *self.scheduler.waiting]

    def add(self, *sequences):
        for each in sequences:
            self.scheduler.add(each)
        return sequences

    def step(self, abort=None):
        spans = self.scheduler.schedule()
        assert bool(spans) == bool(self.open)
        assert sum(span.length for span in spans) <= self.scheduler.max_tokens
        assert len(self.scheduler.running) <= self.scheduler.max_sequences
        if abort:
            self.scheduler.remove(abort)
        for span in spans:
            assert span.length > 0
            for position in range(span.start, span.end):
                self.memory[self.slot(span, position)] = span.sequence.ids[: position + 1]
        for span in spans:
            for position in range(span.end):
                assert self.memory[self.slot(span, position)] == span.sequence.ids[: position + 1]
            if span.sequence is not abort:
                self.scheduler.advance(span, sum(span.sequence.ids) % 2 if span.samples else None)
                if span.sequence.generated == span.sequence.params.max_tokens:
                    self.scheduler.remove(span.sequence)
        self.check_pool()
        return spans

    def slot(self, span, position):
        return span.blocks[position // self.pool.block_size], position % self.pool.block_size

    def check_pool(self):
        assert self.pool.used == len({block for each in self.open for block in each.blocks})
        for event in self.pool.take_events():
            if isinstance(event, BlocksStored):
                assert event.blocks[0] not in self.announced
                assert event.parent is None or event.parent in self.announced
                self.announced[event.blocks[0]] = event
            elif isinstance(event, BlocksRemoved):
                del self.announced[event.blocks[0]]
                assert event.blocks[0] not in {each.parent for each in self.announced.values()}
            else:
                self.announced.clear()
        assert list(self.announced.values()) == self.pool.snapshot()


ACTIONS = st.lists(
    st.one_of(
        st.tuples(st.just("add"), st.lists(st.integers(0, 1), min_size=1, max_size=9), st.integers(1, 7)),
        st.tuples(st.sampled_from(["step", "abort", "flush"]), st.integers(0, 7)),
    ),
    min_size=8,
    max_size=30,
)


@settings(max_examples=120)
@given(st.integers(1, 4), st.integers(0, 4), st.integers(1, 5), st.integers(1, 12), st.booleans(), ACTIONS)
def test_every_sequence_reads_its_own_context_and_finishes(size, spare, sequences, tokens, caching, actions):
    rig = Rig(-(-16 // size) + spare, size, sequences, tokens, caching)
    for action, *values in actions:
        if action == "add":
            rig.add(sequence(*values))
        elif action == "flush":
            assert rig.pool.flush() == (not rig.scheduler.running)
        elif action == "abort" and rig.open:
            rig.step(abort=rig.open[values[0] % len(rig.open)])
        else:
            rig.step()
    for _ in range(16 * len(actions)):
        if not rig.step():
            break
    assert not rig.open
    assert rig.pool.free == rig.pool.size


def test_a_long_prompt_is_chunked_beside_running_sequences():
    rig = Rig(50, 4, max_tokens=10)
    rig.add(sequence([1], 9))
    rig.step()
    rig.add(sequence([0] * 20))
    assert [[span.length for span in rig.step()] for _ in range(3)] == [[1, 9], [1, 9], [1, 2]]


def test_choices_of_one_prompt_compute_it_once():
    rig = Rig(50, 4)
    choices = rig.add(*(sequence([1] * 18, 2) for _ in range(3)))
    computed = Counter()
    while spans := rig.step():
        computed.update({span.sequence: span.length for span in spans})
    assert [computed[choice] for choice in choices] == [19, 3, 3]


def test_the_newest_sequence_is_preempted_and_resumes_first():
    rig = Rig(4, 2)
    old, new, queued = rig.add(sequence([0] * 4, 4), sequence([1] * 4, 4), sequence([0, 1]))
    rig.step()
    rig.step()
    assert (rig.scheduler.running, list(rig.scheduler.waiting)) == ([old], [new, queued])


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    rig = Rig(5, 2)
    for prompt in ([0, 0, 0, 0, 1], [1, 1, 1], [0, 1, 1, 1, 1]):
        rig.add(sequence(prompt))
        rig.step()
    assert len(rig.pool.find_prefix(sequence([0, 0, 0, 0, 1]))) == 1
    assert len(rig.pool.find_prefix(sequence([1, 1, 1]))) == 1


async def test_aborting_a_prompt_that_has_no_room_lets_the_next_one_run():
    pool = BlockPool(4, 2)
    assert pool.admit(sequence([1] * 6), [])  # As the blocks that wait for a decode worker.
    engine = Engine(Scheduler(pool, 8, 100), lambda spans: [Sample(5, finish=Finish("stop"))] * len(spans), 8)
    steps = asyncio.create_task(engine.run())

    with (
        engine.reserve("large", 1) as large,
        engine.generate(large, [sequence([2] * 6)]),
        engine.reserve("small", 1) as small,
        engine.generate(small, [sequence([3])]) as generation,
    ):
        await asyncio.sleep(0)  # The engine finds nothing that it can run, and sleeps.
        engine.abort({"large"})
        async with asyncio.timeout(30):
            assert [delta.tokens async for delta in generation.deltas()] == [[5]]
    steps.cancel()
