from collections import Counter
from typing import get_args

import pytest

from herder.core.errors import InvalidRequest, Unavailable
from herder.core.events import Usage
from herder.settings.routing import PolicyName
from tests.routing.rig import Rig, tokens, words

IDS = tokens(0, 100)


def keyed(key):
    return {"headers": {"x-smg-routing-key": str(key)}}


def crowd(rig, worker, count):
    return [rig.lease(IDS, among=[worker]) for _ in range(count)]


@pytest.mark.parametrize("override", [False, True])
@pytest.mark.parametrize("policy", [name for name in get_args(PolicyName) if name != "plugin"])
def test_every_policy_copes_with_empty_prompts_and_a_changing_fleet(policy, override):
    rig = Rig(3, policy=policy, routing_key_override=override)
    leases = []
    for step in range(30):
        among = rig.workers[step % 3 :]
        leases.append(rig.lease([None, [], IDS][step % 3], among=among, **keyed(step % 4)))
        assert leases[-1].worker in among
        assert rig.last.worker_id == leases[-1].worker.id
        rig.now += 1
        if step % 5 == 4:
            rig.join()
            rig.router.worker_left(rig.workers[0])
            rig.workers = rig.workers[1:]
    for lease in leases:
        lease.prefilled(0)
        lease.usage = Usage(1, 1)
        lease.release()
    assert {lease.worker.load for lease in leases} == {0}
    assert {one.state for one in rig.router.recent(30)} == {"done"}


def test_round_robin_takes_turns_and_passthrough_does_not():
    rig = Rig(3, policy="round_robin")
    assert [rig.serve(IDS) for _ in range(6)] == rig.workers * 2
    rig = Rig(3, policy="passthrough")
    assert {rig.lease(IDS).worker for _ in range(6)} == {rig.workers[0]}


def test_random_is_even_but_not_in_turn():
    rig = Rig(3, policy="random")
    chosen = [rig.serve(IDS) for _ in range(300)]
    assert min(Counter(chosen)[worker] for worker in rig.workers) > 70
    assert chosen[:30] != chosen[3:33]


@pytest.mark.parametrize("metric", ["expected_wait", "requests", "least_requests"])
def test_power_of_two_never_takes_the_busiest(metric):
    rig = Rig(3, policy="power_of_two", power_of_two_load_metric=metric)
    crowd(rig, rig.workers[1], 5)
    assert {rig.serve(IDS) for _ in range(30)} == {rig.workers[0], rig.workers[2]}


def test_least_load_scores_the_expected_wait():
    rig = Rig(3, policy="least_load")
    rig.report(rig.workers[0], num_waiting_reqs=1, num_waiting_uncached_tokens=300, gen_throughput=1000)
    rig.report(rig.workers[1], num_waiting_reqs=1, token_usage=0.5)
    crowd(rig, rig.workers[0], 1)
    crowd(rig, rig.workers[2], 2)
    assert rig.serve(IDS) is rig.workers[0]
    scores = [(300 + 100) / 1000, 1024 / 2000 + 0.15, 2 * 1024 / 1000]
    assert [one.score for one in rig.last.candidates] == pytest.approx(scores)


def test_least_load_passes_over_a_full_queue():
    rig = Rig(2, policy="least_load", least_load_max_waiting_requests=2)
    rig.report(rig.workers[0], num_waiting_reqs=1, num_waiting_uncached_tokens=1)
    rig.report(rig.workers[1], token_usage=0.7)
    assert [rig.lease(IDS).worker for _ in range(2)] == rig.workers


@pytest.mark.parametrize("form", ["ids", "text"])
def test_prefix_hash_looks_at_the_start_only(form):
    rig = Rig(4, policy="prefix_hash")

    def serve(start, end):
        if form == "ids":
            return rig.serve(tokens(start, 256) + tokens(end, 100))
        return rig.serve(prompts=[words(start, 256)[:1024] + words(end, 100)])

    assert len({serve(0, end) for end in range(20)}) == 1
    assert len({serve(start, 0) for start in range(40)}) == 4


def test_prefix_hash_spills_past_both_thresholds():
    rig = Rig(2, policy="prefix_hash")
    chosen = [rig.lease(IDS).worker for _ in range(22)]
    assert chosen.count(chosen[0]) == 21


def test_consistent_hashing_moves_only_the_keys_that_it_must():
    rig = Rig(4, policy="consistent_hashing")
    before = [rig.serve(IDS, **keyed(key)) for key in range(200)]
    assert min(Counter(before).values()) > 30
    after = [rig.serve(IDS, among=rig.workers[1:], **keyed(key)) for key in range(200)]
    assert all(old in (new, rig.workers[0]) for old, new in zip(before, after, strict=True))
    twin = Rig(4, policy="consistent_hashing")
    assert [twin.serve(IDS, **keyed(key)).url for key in range(200)] == [worker.url for worker in before]


@pytest.mark.parametrize(
    ("header", "workers"), [("authorization", 1), ("cookie", 1), ("x-mine", 1), ("x", 4)]
)
def test_consistent_hashing_falls_back_on_who_the_client_is(header, workers):
    rig = Rig(4, policy="consistent_hashing", routing_key_headers=("X-Mine",))
    assert len({rig.serve(IDS, headers={header: "é\udcff"}) for _ in range(40)}) == workers


def test_a_target_worker_keeps_its_number_while_another_is_down():
    rig = Rig(3, policy="consistent_hashing")
    rig.serve(IDS, among=rig.workers[1:])
    assert rig.serve(IDS, headers={"x-smg-target-worker": " 0 "}) is rig.workers[0]
    assert rig.serve(IDS, among=rig.workers[1:], headers={"x-smg-target-worker": "1"}) is rig.workers[1]
    for number, error in [
        ("0", Unavailable),
        ("3", Unavailable),
        ("-1", InvalidRequest),
        ("²", InvalidRequest),
    ]:
        with pytest.raises(error, match="x-smg-target-worker"):
            rig.lease(IDS, among=rig.workers[1:], headers={"x-smg-target-worker": number})


def test_manual_keeps_keys_through_growth_and_an_outage():
    rig = Rig(3, policy="manual")
    homes = [rig.serve(IDS, **keyed(key)) for key in range(20)]
    rig.join()
    assert [rig.serve(IDS, **keyed(key)) for key in range(20)] == homes
    others = [worker for worker in rig.workers if worker is not homes[0]]
    assert len({rig.serve(IDS, among=others, **keyed(0)) for _ in range(10)}) == 1
    assert rig.serve(IDS, **keyed(0)) is homes[0]


def test_new_keys_go_by_the_assignment_mode_and_idle_ones_expire():
    rig = Rig(3, policy="manual", assignment_mode="min_group", max_idle_secs=100)
    crowd(rig, rig.workers[0], 3)
    assert Counter(rig.serve(IDS, **keyed(key)) for key in range(9)) == dict.fromkeys(rig.workers, 3)
    rig = Rig(2, policy="manual", assignment_mode="min_load", max_idle_secs=100)
    home = rig.serve(IDS, **keyed(0))
    crowd(rig, home, 1)
    assert rig.serve(IDS, **keyed(0)) is home
    assert rig.serve(IDS, tenant="another", **keyed(0)) is not home
    rig.now += 101
    assert rig.serve(IDS, **keyed(0)) is not home


def test_the_override_pins_what_the_policy_chose():
    rig = Rig(3, policy="round_robin", routing_key_override=True)
    assert [rig.serve(IDS, **keyed(key)) for key in "aabbca"] == [rig.workers[n] for n in (0, 0, 1, 1, 2, 0)]
    assert {rig.serve(IDS) for _ in range(3)} == set(rig.workers)


def test_bucket_parts_short_prompts_from_long_ones_until_loads_drift_apart():
    rig = Rig(2, policy="bucket", balance_abs_threshold=4, bucket_adjust_interval_secs=22)
    short, long = IDS, IDS * 10
    for ids in ([short] * 10 + [long]) * 2:
        rig.serve(ids)
    assert [rig.serve(ids) for ids in (short, long, long, short)] == [rig.workers[n] for n in (0, 1, 1, 0)]
    assert [rig.lease(long).worker for _ in range(6)] == [rig.workers[1]] * 5 + [rig.workers[0]]


def test_bucket_shares_out_prompts_of_one_length():
    rig = Rig(3, policy="bucket")
    assert Counter(rig.serve(IDS) for _ in range(30)) == dict.fromkeys(rig.workers, 10)


@pytest.mark.parametrize("load", [{"num_waiting_reqs": 8}, {"token_usage": 0.8}])
def test_an_overloaded_worker_is_left_out_unless_all_are(load):
    rig = Rig(2, policy="passthrough")
    rig.report(rig.workers[0], **load)
    assert rig.serve(IDS) is rig.workers[1]
    rig.report(rig.workers[1], **load)
    assert rig.serve(IDS) is rig.workers[0]
    rig = Rig(2, policy="passthrough", disable_worker_overload_protection=True)
    rig.report(rig.workers[0], **load)
    assert rig.serve(IDS) is rig.workers[0]


@pytest.mark.parametrize("load", [{"num_waiting_reqs": 9, "num_running_reqs": 1}, {"token_usage": 0.9}])
def test_shedding_ends_when_the_load_is_seen_to_drain(load):
    rig = Rig(1, worker_overload_shed=True)
    leases = crowd(rig, rig.workers[0], 10)
    rig.report(rig.workers[0], **load)
    with pytest.raises(Unavailable) as refusal:
        rig.lease(IDS)
    assert (refusal.value.code, rig.workers[0].load) == ("worker_overload_protection_shed", 10)
    assert refusal.value.retry_after > 0
    for lease in leases[:3]:
        lease.release()
    assert rig.serve(IDS) is rig.workers[0]
