from dataclasses import replace

import pytest

from herder.settings.routing import RoutingSettings
from herder.sim.engine import EngineModel
from herder.sim.load import presets
from herder.sim.load.stats import UNANSWERED, Sample, summarize
from herder.sim.load.synthetic import Synthetic
from herder.sim.load.virtual import simulate

ROUND_ROBIN = RoutingSettings(policy="round_robin")
LONE_USER = Synthetic(
    engine=EngineModel(prefill_rate=1000, step=0.01),
    duration=10.1,
    warmup=1.9,
    prompt_tokens=160,
    output_tokens=10,
)
CONVERSATIONS = replace(presets.PREFILL_SLOWS_DECODE, duration=5, warmup=1)


def test_a_lone_user_sees_the_engine_s_own_times():
    summary = simulate(LONE_USER.build(seed=0, workers=1), ROUND_ROBIN)
    assert (summary.ttft_ms.mean, summary.tpot_ms.mean, summary.latency_ms.p99) == pytest.approx(
        (160, 10, 250)
    )
    assert (summary.requests, summary.failed, summary.hit_rate) == (33, 0, 0)
    assert summary.output_tokens_per_s == pytest.approx(33 * 10 / 8.2)


def test_the_hit_rate_is_the_cached_share_of_prompt_tokens():
    summary = simulate(replace(LONE_USER, shared_prefix=0.5).build(seed=0, workers=1), ROUND_ROBIN)
    assert (summary.hit_rate, summary.ttft_ms.mean) == pytest.approx((0.5, 80))


def test_an_overloaded_fleet_s_backlog_is_waited_for_or_counted():
    workload = replace(LONE_USER, rate=20).build(seed=0, workers=1)
    patient, hasty = (simulate(workload, ROUND_ROBIN, drain=drain) for drain in (60, 2))
    assert patient.requests == hasty.requests
    assert patient.failed == 0
    assert hasty.errors == {UNANSWERED: hasty.unanswered}
    assert hasty.unanswered > hasty.requests / 2
    assert 4000 < hasty.ttft_ms.mean < patient.ttft_ms.mean


def test_statistics_score_the_window_and_keep_failures_out_of_the_times():
    samples = [
        Sample(0.5, 0.5, 0.9, 1.5, prompt_tokens=10, cached_tokens=10, output_tokens=7),
        Sample(1, 1, 1.1, 1.5, prompt_tokens=100, cached_tokens=50, output_tokens=5),
        Sample(2, 2, 2.3, 4, prompt_tokens=100, output_tokens=1),
        Sample(2, 2, end=2, error="HTTP 503"),
        Sample(3, 3),
    ]
    summary = summarize(samples, 1, 3, now=5)
    assert (summary.requests, summary.errors) == (4, {"HTTP 503": 1, UNANSWERED: 1})
    assert (summary.ttft_ms.mean, summary.ttft_ms.p50, summary.tpot_ms.mean) == pytest.approx((800, 300, 100))
    assert (summary.output_tokens_per_s, summary.hit_rate) == (6, 0.25)
    assert summarize(samples[2:], 1, 3, now=5).hit_rate is None


@pytest.mark.parametrize("policy", ["cache_aware", "random", "power_of_two"])
def test_a_run_is_deterministic(policy):
    workload = CONVERSATIONS.build(seed=3, workers=8)
    assert simulate(workload, RoutingSettings(policy=policy)) == simulate(
        workload, RoutingSettings(policy=policy)
    )


@pytest.mark.parametrize("kv_events", [True, False])
def test_the_real_policy_decides(kv_events):
    workload = CONVERSATIONS.build(seed=3, workers=8)
    assert simulate(workload, kv_events=kv_events).hit_rate > simulate(workload, ROUND_ROBIN).hit_rate + 0.2
