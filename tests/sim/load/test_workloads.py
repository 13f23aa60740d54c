from dataclasses import replace
from itertools import islice, pairwise, takewhile
from typing import get_args

import pytest

from herder.core.errors import SetupError
from herder.settings.bench import WorkloadName
from herder.sim.load import presets
from herder.sim.load.presets import build, preset
from herder.sim.load.traces import read_trace
from tests.sim.load.samples import LOG, conversation, growing, long_log, request, write


def turns_of(workload, each=1):
    return [list(islice(session.turns, each)) for session in workload.sessions()]


def in_common(first, second):
    pairs = zip(first.prompt.keys(), second.prompt.keys(), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def test_every_preset_is_a_choice_of_the_flag():
    assert set(get_args(WorkloadName)) == set(presets.PRESETS)


def test_agent_scaling(tmp_path):
    requests = [
        request(range(41), 15, 10),
        request(range(3200)),
        request(range(50), 1700, 500),
        request(range(60), 170),
    ]
    workload = preset("agent", read_trace(write(tmp_path / "a.json", conversation(*requests))))
    users = turns_of(workload, 6)
    assert len(users) == 96
    assert {(turn.prompt.length, turn.output_tokens, turn.think) for turns in users for turn in turns} == {
        (20, 2, 0.4),
        (25, 100, 2.4),
        (30, 10, 0),
    }
    assert {turns[0].prompt.length for turns in users} == {20, 25, 30}
    assert (workload.warmup, workload.duration, workload.engine.cache_blocks) == (4, 20, 600)


@pytest.mark.parametrize(("recipe", "prefix"), [(presets.AGENT, 2), (presets.UNSCALED_AGENT, 256)])
def test_turns_extend_each_other_and_users_share_only_the_tools_and_system_prompt(tmp_path, recipe, prefix):
    users = turns_of(build(recipe, read_trace(write(tmp_path / "a.json", growing())), seed=1, workers=8), 5)
    for turns in users[:8]:
        for turn, following in pairwise(turns):
            same_conversation = following.prompt.length > turn.prompt.length
            assert in_common(turn, following) == (turn.prompt.length if same_conversation else prefix)
    assert {in_common(one[0], other[0]) for one, other in pairwise(users)} == {prefix}


def test_a_change_in_any_block_of_a_shrunk_token_shows(tmp_path):
    path = write(
        tmp_path / "a.json", conversation(request(range(12)), request([*range(6), 99, *range(7, 12)]))
    )
    users = turns_of(preset("agent", read_trace(path)), 2)
    assert {in_common(*turns) for turns in users if turns[0].prompt.owner == turns[1].prompt.owner} == {3}


def test_mooncake_scaling(tmp_path):
    recipe = replace(presets.MOONCAKE, rate=0.15)
    workload = build(recipe, read_trace(write(tmp_path / "log", *LOG)), seed=0, workers=8)
    assert [session.start for session in workload.sessions()] == [0, 5, 20]
    first, second, third = (turn for (turn,) in turns_of(workload))
    assert [(turn.prompt.length, turn.output_tokens) for turn in (first, second, third)] == [
        (34, 10),
        (32, 2),
        (64, 100),
    ]
    assert (in_common(first, second), in_common(first, third)) == (16, 32)
    assert workload.engine.prefill_rate == pytest.approx((34 + 16 + 32) / (8 * 20 * 0.7))


def test_an_unscaled_log_keeps_its_sizes_and_pace(tmp_path):
    trace = read_trace(write(tmp_path / "log", *LOG))
    workload = build(presets.UNSCALED_MOONCAKE, trace, seed=0, workers=8)
    assert [(s.start, s.turns[0].prompt.length, s.turns[0].output_tokens) for s in workload.sessions()] == [
        (0, 1100, 160),
        (0.5, 1024, 1),
        (2, 2048, 9000),
    ]
    part = build(replace(presets.UNSCALED_MOONCAKE, speedup=2, duration=0.9), trace, seed=0, workers=8)
    assert [session.start for session in part.sessions()] == [0, 0.25]
    with pytest.raises(SetupError, match="holds 3 requests, and a run of 20 s needs 2000"):
        preset("mooncake", trace)


def test_more_workers_get_more_load_with_content_of_its_own(tmp_path):
    log = read_trace(write(tmp_path / "log", *long_log(200)))
    recipe = replace(presets.MOONCAKE, duration=2, warmup=0)
    small, large = (build(presets.sized_for(recipe, n), log, seed=0, workers=n) for n in (8, 20))
    starts = [session.start for session in large.sessions()]
    assert starts == sorted(starts)
    assert len({turn.prompt.keys().tobytes() for (turn,) in turns_of(large)}) == len(starts) == 500
    assert large.engine.prefill_rate == pytest.approx(small.engine.prefill_rate, rel=0.02)
    assert (
        len(turns_of(preset("agent", read_trace(write(tmp_path / "a", growing())), workers=500), 0)) == 6000
    )


@pytest.mark.parametrize("name", ["synthetic", "no_shared_prefixes", "agent", "mooncake"])
def test_the_seed_alone_decides_the_requests(tmp_path, name):
    records = {"agent": [growing()], "mooncake": long_log(150)}.get(name)
    trace = records and read_trace(write(tmp_path / "trace", *records))
    recipe = replace(presets.PRESETS[name], duration=1, warmup=0)
    one, again, other = (turns_of(build(recipe, trace, seed=seed, workers=8))[:10] for seed in (1, 1, 2))
    assert all(
        in_common(a, b) == a.prompt.length == b.prompt.length for (a,), (b,) in zip(one, again, strict=True)
    )
    assert not any(in_common(a, b) for (a,), (b,) in zip(one, other, strict=True))


def test_synthetic_groups_share_a_prefix_and_turns_grow():
    recipe = replace(
        presets.SYNTHETIC, prompt_tokens=100, output_tokens=8, shared_prefix=0.6, prefix_groups=3, turns=2
    )
    users = turns_of(recipe.build(seed=0, workers=8), 2)
    assert len({turns[0].prompt.keys()[:60].tobytes() for turns in users}) == 3
    assert {in_common(one[0], other[0]) for one, other in pairwise(users)} == {0, 60}
    assert {(in_common(first, second), second.prompt.length) for first, second in users} == {(100, 140)}


def test_no_shared_prefixes_has_none_and_arrives_at_its_rate():
    turns = [turn for (turn,) in turns_of(preset("no_shared_prefixes"))]
    assert len({turn.prompt.keys()[0] for turn in turns}) == len(turns)
    assert len(turns) == pytest.approx(40 * 20, rel=0.1)


@pytest.mark.parametrize(("name", "reuse"), [("conversation", 0.37), ("synthetic", 0.65)])
def test_public_logs_keep_their_published_reuse(shared_data, name, reuse):
    log = read_trace(shared_data / "traces" / f"mooncake_{name}_trace.jsonl.gz")
    recipe = replace(presets.UNSCALED_MOONCAKE, prompt_divisor=32, prefill_load=1)
    workload = build(recipe, log, seed=0, workers=1)
    total = sum(turn.prompt.length for (turn,) in turns_of(workload))
    assert 1 - workload.engine.prefill_rate * workload.duration / total == pytest.approx(reuse, abs=0.015)


def test_public_conversations_are_read_whole(shared_data):
    trace = read_trace(shared_data / "traces" / "agent")
    assert (len(trace.conversations), sum(map(len, trace.conversations))) == (60, 4204)
