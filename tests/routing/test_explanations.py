import gc
import weakref

import msgspec
import pytest

from herder.core.cache_events import BlocksRemoved
from herder.core.events import Usage
from herder.core.request import Tool
from herder.routing.explanation import Change
from tests.routing.rig import Rig, message, stored, tokens, words

A, B = tokens("A", 320), tokens("B", 160)
ROLES = ("system", "user", "assistant", "user", "assistant", "user")
TALK = [message(role, words(number, 100)) for number, role in enumerate(ROLES)]
TOOLS = [Tool({"name": name, "description": words(name, 50)}) for name in "abc"]


def test_a_request_is_followed_from_routing_to_its_end():
    rig = Rig(2)
    home = rig.serve(A, cached=0)
    assert (rig.last.reason, rig.last.missed_tokens) == ("new", {"new": 320})
    with rig.lease(A + B) as lease:
        assert (rig.last.state, rig.last.expected_cached_tokens, rig.last.cached_tokens) == (
            "waiting",
            320,
            None,
        )
        lease.prefilled(320)
        assert (rig.last.state, rig.last.cached_tokens) == ("running", 320)
    shown = msgspec.json.decode(msgspec.json.encode(rig.router.explain("request-1")))
    assert (shown["state"], shown["worker_id"], shown["missed_tokens"]) == ("done", home.id, {"new": 160})
    assert min(shown["candidates"], key=lambda one: one["score"])["worker_id"] == home.id
    assert "grpc://" not in str(shown)


def test_a_repeated_prompt_misses_nothing():
    rig = Rig(1)
    rig.serve(A, cached=0)
    rig.serve(A, cached=304)
    assert (rig.last.expected_cached_tokens, rig.last.reason, rig.last.missed_tokens) == (304, None, {})


@pytest.mark.parametrize("events", [True, False])
def test_evicted(events):
    rig = Rig(1, events=events)
    rig.serve(A, cached=0)
    rig.publish(rig.workers[0], 0, stored(A), BlocksRemoved(stored(A).blocks[4:]))
    rig.serve(A + B, cached=64)
    assert rig.last.expected_cached_tokens == (64 if events else 320)
    assert rig.last.missed_tokens == {"evicted": 256, "new": 160}
    assert rig.counted("herder_cache_misses_total") == {("base", "new"): 1, ("base", "evicted"): 1}
    assert rig.counted("herder_cache_missed_tokens_total") == {("base", "new"): 480, ("base", "evicted"): 256}


def test_moved():
    rig = Rig(2, policy="round_robin")
    rig.serve(A, cached=0)
    rig.serve(A + B, cached=0)
    assert (rig.last.reason, rig.last.missed_tokens) == ("moved", {"moved": 320, "new": 160})


def test_a_retry_does_not_blame_eviction_for_what_its_failed_attempt_never_stored():
    rig = Rig(2)
    query = rig.query(A)
    rig.router.lease(query, rig.workers[:1]).release()
    assert rig.last.state == "failed"
    with rig.router.lease(query, rig.workers[1:]) as lease:
        lease.prefilled(0)
    explanation = rig.router.explain(query.call.id)
    assert (explanation.worker_id, explanation.missed_tokens) == (rig.workers[1].id, {"new": 320})
    assert rig.counted("herder_cache_misses_total") == {("base", "new"): 1}


def edited(parts, place, part):
    return [*parts[:place], part, *parts[place + 1 :]]


@pytest.mark.parametrize("token_lane", [True, False])
@pytest.mark.parametrize(
    ("tools", "messages", "change"),
    [
        (TOOLS, TALK, None),
        (TOOLS, edited(TALK, 0, message("system", "It is 12:01.")), ("message", 0)),
        (TOOLS, edited(TALK, 2, message("assistant", "Shortened.")), ("message", 2)),
        (TOOLS, edited(TALK, 3, message("user", "Reworded.")), ("message", 3)),
        (TOOLS, TALK[:1] + TALK[2:], ("message", 1)),
        (edited(TOOLS, 1, Tool({"name": "d"})), TALK, ("tool", 1)),
        (TOOLS[:2], TALK, ("tool", 2)),
        (TOOLS, [TALK[0], message("user", words("other", 100))], None),
        (TOOLS, [TALK[0], message("user", "Hi"), message("assistant", "Hello"), TALK[3]], None),
    ],
)
def test_the_changed_part_is_named(token_lane, tools, messages, change):
    rig = Rig(1)
    for request in ({"tools": TOOLS, "messages": TALK[:4]}, {"tools": tools, "messages": messages}):
        rig.serve(list(msgspec.json.encode(request)) if token_lane else None, **request)
    assert rig.last.changed_at == (change and Change(*change, since_request="request-0"))
    assert rig.last.reason == ("changed" if change else "new")


def test_a_relayed_reply_tells_its_figures_at_the_end():
    rig = Rig(1)
    rig.serve(messages=TALK[:4], usage=Usage(prompt_tokens=1000))
    rig.serve(messages=TALK, usage=Usage(prompt_tokens=1500, cached_tokens=976))
    assert (rig.last.prompt_tokens, rig.last.cached_tokens) == (1500, 976)
    assert list(rig.last.missed_tokens) == ["new"]


def test_the_history_is_bounded_and_keeps_no_prompt():
    rig = Rig(1, events=True, routing_history_size=3)
    query = rig.query(A, messages=TALK)
    ids = weakref.ref(query.ids)
    with rig.router.lease(query, rig.workers) as lease:
        lease.prefilled(0)
    del query, lease
    rig.now += 1
    rig.serve(B)
    gc.collect()
    assert ids() is None
    assert rig.router.explain("request-0")
    rig.serve(B)
    rig.serve(B)
    assert [one.request_id for one in rig.router.recent(10**30)] == ["request-3", "request-2", "request-1"]
    assert (rig.router.explain("request-0"), rig.router.recent(-1)) == (None, [])


def test_the_history_can_be_turned_off():
    rig = Rig(2, routing_history_size=0)
    assert rig.serve(A) is rig.serve(A)
    assert rig.router.recent(5) == []
