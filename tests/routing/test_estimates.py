"""The approximate index, for workers that send no KV events."""

import gc
import tracemalloc

import pytest

from herder.core.events import Usage
from herder.core.request import MediaRef, Message, Text, Tool, ToolCall
from tests.routing.rig import Rig, message, tokens, words

PROMPTS = [tokens(seed, 320) for seed in range(40)]


def test_the_reported_capacity_bounds_it():
    rig = Rig(1)
    rig.report(rig.workers[0], max_total_num_tokens=800)
    for ids in PROMPTS[:3]:
        rig.serve(ids)
    assert rig.credited(PROMPTS[0][:160]) == [160]
    assert rig.credited(PROMPTS[0]) == [160]


def test_misses_teach_it_the_capacity_and_hits_undo_that():
    rig = Rig(1)
    rig.serve(PROMPTS[0], cached=16)
    for ids in PROMPTS * 3:
        rig.serve(ids, cached=0)
    rig.serve(PROMPTS[0], cached=0)
    assert rig.last.expected_cached_tokens == 0
    for ids in PROMPTS * 2:
        rig.serve(ids, cached=304)
    assert rig.last.expected_cached_tokens == 304


def test_a_worker_that_always_says_0_teaches_nothing():
    rig = Rig(1)
    for ids in PROMPTS * 3:
        rig.serve(ids, usage=Usage(prompt_tokens=320))
    assert (rig.last.expected_cached_tokens, rig.last.cached_tokens) == (304, None)


def test_a_failed_attempt_leaves_only_what_was_there():
    rig = Rig(1)
    rig.serve(PROMPTS[0])
    rig.lease(PROMPTS[0] + PROMPTS[1]).release()
    assert rig.credited(PROMPTS[0] + PROMPTS[1]) == [320]


def test_tokens_per_byte_are_learned_from_usage():
    rig = Rig(1)
    for seed in range(30):
        rig.serve(prompts=[words(seed, 400)[:2000]], usage=Usage(prompt_tokens=1000))
    rig.lease(prompts=[words("new", 800)[:4000]])
    assert rig.last.prompt_tokens == pytest.approx(2000, rel=0.02)


def test_a_long_message_matches_as_far_as_it_is_the_same():
    rig = Rig(1)
    document = words(0, 1000)[:4000]
    rig.serve(messages=[message("user", document + "Who wrote it?")])
    rig.serve(messages=[message("user", document + "What is it about, in short?")])
    assert rig.last.expected_cached_tokens == pytest.approx(1000, abs=16)


@pytest.mark.parametrize(
    "make",
    [
        lambda text: {"tools": [Tool({"name": text})]},
        lambda text: {"messages": [Message("assistant", [ToolCall("1", "f", text)])]},
        lambda text: {"messages": [Message("user", [MediaRef("image", text)])]},
        lambda text: {"messages": [Message("user", [Text("\ud800" + text)])]},
        lambda text: {"tools": [Tool({"name": "\ud800" + text})]},
        lambda text: {"prompts": [[ord(text)]]},
        lambda text: {"prompts": [[-1, 2**40, ord(text)]]},
    ],
)
def test_every_part_of_a_relayed_request_counts(make):
    rig, tail = Rig(1), words(0, 200)
    expected = []
    for text in "aab":
        request = make(text)
        rig.serve(**{**request, "prompts": [*request.get("prompts", ()), tail]})
        expected.append(rig.last.expected_cached_tokens)
    assert expected[0] == expected[2] == 0 < expected[1]


@pytest.mark.parametrize("events", [True, False])
def test_memory_stops_growing(events):
    rig = Rig(2, events=events, max_tree_size=4096, routing_history_size=5, routing_key_override=True)

    def memory_after(seeds):
        for seed in seeds:
            talk = [message("system", "s"), message("user", str(seed))]
            rig.serve([seed] * 20, messages=talk, headers={"x-smg-routing-key": str(seed)})
            rig.now += 1000
        rig.metrics.read()  # Empties the history's batch.
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = memory_after(range(200))
        assert memory_after(range(200, 600)) - before < 10_000
    finally:
        tracemalloc.stop()
