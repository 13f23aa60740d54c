from collections import Counter
from random import Random

import pytest

from herder.core.prompt import pack_ids
from tests.routing.rig import Rig, message, stored, tokens, words

HISTORY = tokens("history", 1600)


@pytest.mark.parametrize("form", ["ids", "messages", "prompts"])
def test_conversations_with_one_system_prompt_spread_out_and_stay_put(form):
    # Field case 28: eight conversations with long histories, five turns, four workers.
    rig, order = Rig(4), Random(0)
    talks = [[words("system", 300), words(talk, 1000)] for talk in range(8)]
    homes = [set() for _ in talks]
    for turn in range(5):
        leases = []
        for talk in order.sample(range(8), 8):
            parts = talks[talk]
            request = {
                "ids": [int(word) for part in parts for word in part.split()],
                "messages": [message("user" if n % 2 else "assistant", text) for n, text in enumerate(parts)],
                "prompts": ["\n".join(parts)],
            }
            leases.append(rig.lease(**{form: request[form]}))
            homes[talk].add(leases[-1].worker)
            parts += words(f"{talk}/{turn}/reply", 40), words(f"{talk}/{turn}", 40)
        for lease in leases:
            finish(rig, lease)
    assert all(len(home) == 1 for home in homes)
    assert Counter(home.pop() for home in homes) == dict.fromkeys(rig.workers, 2)


def test_conversations_that_take_turns_on_an_idle_fleet_spread_out_too():
    rig, shares = Rig(4), Counter()
    for wave in range(5):
        talks = [tokens(wave, 200) + tokens(f"{wave}/{talk}", 800) for talk in range(8)]
        homes = [[rig.serve(ids[: 800 + 50 * turn]) for ids in talks] for turn in range(5)]
        assert all(turn == homes[0] for turn in homes)
        shares.update(homes[0])
        assert all(abs(shares[worker] - shares.total() / 4) <= 3 for worker in rig.workers)
        assert len(shares) == 4


def test_questions_on_one_document_stay_with_it_on_an_idle_fleet():
    rig = Rig(4)
    assert len({rig.serve(HISTORY + tokens(question, 40)) for question in range(40)}) == 1


def finish(rig, lease):
    rig.now += 0.1
    lease.prefilled(None)
    lease.release()


def test_a_prompt_follows_the_events_to_a_worker_that_it_was_never_sent_to():
    rig = Rig(4, events=True)
    rig.publish(rig.workers[2], 0, stored(HISTORY))
    assert rig.serve(HISTORY + tokens(0, 50)) is rig.workers[2]


def test_samples_of_one_prompt_share_its_prefill():
    rig = Rig(4)
    query = rig.query(HISTORY)
    assert len({rig.router.lease(query, rig.workers).worker for _ in range(3)}) == 1


def test_a_short_queue_is_worth_a_hit_and_a_long_one_is_not():
    rig = Rig(2)
    home = rig.serve(HISTORY)
    rig.lease(tokens(1, 1000), among=[home])
    assert rig.lease(HISTORY).worker is home
    rig.lease(tokens(2, 20_000), among=[home])
    assert rig.lease(HISTORY).worker is not home
    assert rig.last.reason == "moved"
    assert rig.counted("smg_cache_aware_policy_branch_total") == {
        ("expected_wait_fallback",): 3,
        ("tree_match",): 1,
        ("spill",): 1,
    }


def test_a_hot_prompt_spreads_when_its_worker_is_busy_decoding():
    rig = Rig(4)
    for _ in range(200):
        rig.lease(HISTORY[:320]).prefilled(None)
    assert min(worker.load for worker in rig.workers) > 20


def test_a_stream_that_opens_at_once_does_not_cost_the_affinity():
    rig = Rig(2)
    for seed in range(300):
        with rig.lease(tokens(seed, 100)) as lease:
            lease.prefilled(None)
            rig.now += 1
    home = rig.serve(HISTORY)
    rig.lease(HISTORY).prefilled(None)
    assert rig.lease(HISTORY).worker is home


def test_a_prefix_that_many_prompts_start_with_is_copied_rather_than_waited_for():
    def waits(forks):
        rig = Rig(2)
        home = rig.serve(HISTORY)
        for fork in range(forks):
            rig.serve(HISTORY + tokens(fork, 40), among=[home])
        rig.lease(tokens("other", 2000), among=[home])
        return rig.lease(HISTORY + tokens("last", 40)).worker is home

    assert waits(forks=0)
    assert not waits(forks=10)


def test_requests_from_other_gateways_count_as_load():
    rig = Rig(2)
    rig.report(rig.workers[0], num_running_reqs=30)
    assert rig.serve(HISTORY) is rig.workers[1]


def test_a_full_cache_turns_new_prompts_away():
    rig = Rig(2)
    rig.report(rig.workers[0], token_usage=0.7)
    assert rig.serve(HISTORY) is rig.workers[1]


@pytest.mark.parametrize(("stream", "stays"), [(True, False), (False, True)])
def test_silence_means_a_queue_only_if_the_replies_stream(stream, stays):
    rig, talk = Rig(2), [words("talk", 300)]
    home = rig.serve(prompts=talk)
    for seed in range(3):
        rig.lease(prompts=[words(seed, 5000)], among=[home], stream=stream)
    rig.now += 60
    assert (rig.lease(prompts=talk).worker is home) == stays


def test_a_query_is_hashed_once_unless_its_ids_are_replaced():
    rig = Rig(1)
    rig.router.study(query := rig.query(HISTORY))
    studied = query.fingerprint
    rig.router.lease(query, rig.workers)
    assert query.fingerprint is studied
    query.ids = pack_ids(HISTORY * 2)
    rig.router.lease(query, rig.workers)
    assert rig.last.prompt_tokens == 3200
