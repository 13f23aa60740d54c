"""Filters: each takes the candidates and returns those that remain."""

from random import Random

from herder.core.errors import Unavailable
from herder.routing.policy import Candidates, Filter, Placement
from herder.settings.routing import RoutingSettings


def first(_: Placement, candidates: Candidates) -> Candidates:
    return candidates[:1]


def sample(count: int, random: Random) -> Filter:
    return lambda _, candidates: random.sample(candidates, min(count, len(candidates)))


def uncrowded(factor: float, margin: int) -> Filter:
    """Leaves out a worker whose load is above the mean by both the factor and the margin."""

    def narrow(_: Placement, candidates: Candidates) -> Candidates:
        loads = [candidate.worker.load for candidate in candidates]
        mean = sum(loads) / len(loads)
        most = max(mean * factor, mean + margin)
        return candidates if max(loads) <= most else [one for one in candidates if one.worker.load <= most]

    return narrow


def short_queue(limit: int) -> Filter:
    def narrow(_: Placement, candidates: Candidates) -> Candidates:
        return [one for one in candidates if one.report.waiting + one.report.requests_since < limit]

    return narrow if limit else lambda _, candidates: candidates


def not_overloaded(settings: RoutingSettings, retry_after: float) -> Filter:
    most_waiting, most_usage = settings.worker_overload_waiting_requests, settings.worker_overload_token_usage

    def narrow(_: Placement, candidates: Candidates) -> Candidates:
        # The report is tried first only because it is cheaper: the corrected figures are never higher.
        remaining = [
            one
            for one in candidates
            if (one.report.waiting < most_waiting or one.waiting < most_waiting)
            and (one.report.kv_usage < most_usage or one.kv_usage < most_usage)
        ]
        if not remaining and settings.worker_overload_shed:
            raise Unavailable(
                "Every worker that could serve this request is overloaded.",
                code="worker_overload_protection_shed",
                retry_after=retry_after,
            )
        return remaining

    return (lambda _, candidates: candidates) if settings.disable_worker_overload_protection else narrow
