"""Scorers: each gives a number for every candidate, and the lowest wins."""

from collections.abc import Callable, Sequence
from random import Random

from xxhash import xxh3_64_intdigest

from herder.routing.candidate import Candidate
from herder.routing.policy import Candidates, Placement, Scorer
from herder.settings.routing import RoutingSettings

MAX_KV_USAGE = 0.999


def turn(_: Placement, candidates: Candidates) -> Sequence[float]:
    """Whoever has waited longest, which stays fair while workers come and go."""
    latest = max([one.last_turn for one in candidates])
    return [one.last_turn - latest for one in candidates]


def in_flight(_: Placement, candidates: Candidates) -> Sequence[float]:
    return [one.worker.load for one in candidates]


def requests(_: Placement, candidates: Candidates) -> Sequence[float]:
    return [one.worker.load + one.report.others_load for one in candidates]


def chance(random: Random) -> Scorer:
    return lambda _, candidates: [random.random() for _ in candidates]


def rendezvous(key_of: Callable[[Placement], bytes | None], otherwise: Scorer) -> Scorer:
    """Each key ranks the workers in its own fixed order, so only a lost worker's keys ever move."""

    def score(placement: Placement, candidates: Candidates) -> Sequence[float]:
        key = key_of(placement)
        if not key:
            return otherwise(placement, candidates)
        digest = xxh3_64_intdigest(key).to_bytes(8)
        return [xxh3_64_intdigest(digest, one.seed) / 2**64 for one in candidates]

    return score


def expected_wait(settings: RoutingSettings) -> Scorer:
    """Seconds: queued and newly sent tokens over throughput, plus a term that soars as the KV cache fills."""
    mean_prefill = settings.least_load_mean_prefill_tokens
    default_rate = settings.least_load_default_throughput

    def wait(candidate: Candidate, fleet_rate: float) -> float:
        report = candidate.report
        if not report.loads:
            return candidate.worker.load * mean_prefill / fleet_rate
        tokens = (report.waiting_tokens or report.waiting * mean_prefill) + report.tokens_since
        usage = min(report.kv_usage, MAX_KV_USAGE)
        pressure = settings.least_load_kv_pressure_weight * usage / (1 - usage)
        return tokens / (report.throughput if report.throughput > 0 else default_rate) + pressure

    def score(_: Placement, candidates: Candidates) -> Sequence[float]:
        rates = [one.report.throughput for one in candidates if one.report.throughput > 0]
        fleet_rate = sum(rates) / len(rates) if rates else default_rate
        return [wait(one, fleet_rate) for one in candidates]

    return score
