"""The few totals that the dashboard plots. The page makes rates of them, so the gateway keeps no history."""

from math import fsum

from msgspec import Struct

from herder.server.readings import Reading, Readings


class Totals(Struct):
    """Each falls only when a process restarts."""

    requests: float
    failures: float
    """Requests that their client gave up are not among them."""
    prompt_tokens: float
    cached_tokens: float
    output_tokens: float
    first_token_secs: float


class Stats(Struct):
    totals: Totals
    first_token_bounds: tuple[float, ...]
    first_token_counts: list[float]
    """One for each bound, and one for the times above the last."""
    serving: float
    queued: float


def stats_of(readings: Readings) -> Stats:
    tokens, errors = readings["smg_router_tokens_total"], readings["smg_router_request_errors_total"]
    first_token = readings["smg_router_ttft_seconds"]
    nothing = [0.0] * (len(first_token.buckets) + 2)
    *counts, seconds = map(fsum, zip(nothing, *first_token.series.values(), strict=True))
    totals = Totals(
        requests=_total(readings["smg_router_requests_total"]),
        failures=_total(errors) - _total(errors, error_type="cancelled"),
        prompt_tokens=_total(tokens, token_type="input"),
        cached_tokens=_total(readings["herder_cached_tokens_total"]),
        output_tokens=_total(tokens, token_type="output"),
        first_token_secs=seconds,
    )
    return Stats(
        totals,
        first_token.buckets,
        counts,
        serving=_total(readings["smg_admission_inflight"]),
        queued=_total(readings["herder_admission_queued"]),
    )


def _total(reading: Reading, **wanted: str) -> float:
    places = [(reading.labels.index(label), value) for label, value in wanted.items()]
    return sum(
        count
        for labels, (count,) in reading.series.items()
        if all(labels[place] == value for place, value in places)
    )
