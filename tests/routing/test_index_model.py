"""The prefix index against models that keep every prefix in full."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from herder.core.cache_events import BlocksRemoved, BlocksStored, CacheCleared
from herder.core.prompt import pack_ids
from herder.routing.keys import block_keys
from herder.routing.trail import Trail
from tests.routing.rig import Rig

prompts = st.lists(st.integers(0, 1), max_size=12).map(tuple)


def prefixes(prompt):
    return [prompt[:end] for end in range(1, len(prompt) + 1)]


def depth_in(held, prompt):
    return next((depth for depth, prefix in enumerate(prefixes(prompt)) if prefix not in held), len(prompt))


def keys_of(prompt):
    return block_keys(pack_ids(prompt), 1)


@given(st.lists(st.sampled_from([0, 1, 2**31, 2**32 - 1]), max_size=40), st.integers(1, 5), st.integers(1, 8))
def test_keys_continue_from_a_parent(ids, size, blocks):
    keys = block_keys(pack_ids(ids), size)
    assert len(set(keys)) == len(ids) // size
    if blocks <= len(keys):
        assert block_keys(pack_ids(ids[blocks * size :]), size, keys[blocks - 1]) == keys[blocks:]


def test_a_key_stands_for_its_whole_prefix():
    ids = [7] * 5000 * 4
    keys = block_keys(pack_ids(ids), 4)
    for place in (0, 3, 4, 1023, 1024, 19_999):
        other = block_keys(pack_ids([*ids[:place], 8, *ids[place + 1 :]]), 4)
        assert other[: place // 4] == keys[: place // 4]
        assert set(other[place // 4 :]).isdisjoint(keys)


@given(st.lists(st.tuples(prompts, st.integers(0, 12)), max_size=30), st.integers(0, 30))
def test_a_trail_is_an_lru_cache_of_blocks(steps, capacity):
    trail, held = Trail(), {}
    for prompt, guess in steps:
        assert trail.depth(keys_of(prompt), 0, guess) == depth_in(held, prompt)
        assert trail.depth(keys_of(prompt), 1, guess) == 0
        assert trail.add(keys_of(prompt), 0, guess).known == depth_in(held, prompt)
        trail.trim(capacity, 1000)
        for prefix in reversed(prefixes(prompt)):
            held.pop(prefix, None)
            held[prefix] = None
        while len(held) > capacity:
            del held[next(iter(held))]
        assert trail.size == len(held)


@given(st.lists(prompts | st.integers(0, 20), max_size=40))
def test_cutting_runs_in_any_order_never_invents_or_leaks_blocks(steps):
    trail, live = Trail(), []
    for step in steps:
        if isinstance(step, tuple):
            held = {prefix for prompt, _ in live for prefix in prefixes(prompt)}
            assert trail.depth(keys_of(step), 0) <= depth_in(held, step)
            live.append((step, trail.add(keys_of(step), 0)))
            assert trail.depth(keys_of(step), 0) == len(step)
        elif live:
            trail.cut(live.pop(step % len(live))[1])
        assert trail.size == sum(len(run.keys) for _, run in live)


class Engine:
    """Stores each block of a prompt anew from a given depth, so that some are held twice."""

    def __init__(self, rig, worker):
        self.held = Counter()
        self._publish = lambda number, event: rig.publish(worker, number, event)
        self._sequence = 0

    def store(self, prompt, start):
        start = min(start, depth_in(self.held, prompt))
        fresh = prefixes(prompt)[start:]
        self.held.update(fresh)
        parent = hash(prompt[:start]) if start else None
        self.publish(BlocksStored(parent, list(map(hash, fresh)), pack_ids(prompt[start:]), 1))

    def evict(self, choice, holes):
        parents = {prefix[:-1] for prefix in self.held}
        free = [
            prefix for prefix, copies in self.held.items() if holes or copies > 1 or prefix not in parents
        ]
        if free:
            self.held -= Counter([victim := free[choice % len(free)]])
            self.publish(BlocksRemoved([hash(victim)]))

    def clear(self):
        self.held.clear()
        self.publish(CacheCleared())

    def publish(self, event):
        self._publish(self._sequence, event)
        self._sequence += 1


@settings(max_examples=80)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9), prompts, st.integers(0, 12))), st.booleans())
def test_the_exact_index_follows_its_engines(steps, holes):
    rig = Rig(3, events=True, block_size=1)
    engines = [Engine(rig, worker) for worker in rig.workers]
    for engine in engines:
        engine.clear()
    for worker, action, prompt, number in steps:
        if action < 5:
            engines[worker].store(prompt, number)
        elif action < 9:
            engines[worker].evict(number, holes)
        else:
            engines[worker].clear()
        for probe in (prompt, steps[0][2]):
            credited = rig.credited(probe)
            truth = [depth_in(engine.held, probe) for engine in engines]
            assert max(credited) == max(truth)
            assert holes or credited == truth
