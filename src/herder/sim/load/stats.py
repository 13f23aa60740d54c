"""What the client saw of each request, and the figures that sum a run up."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec import Struct

UNANSWERED = "unanswered at the end of the run"
MAX_ERROR_KINDS = 20
STATISTICS = ("mean", "p50", "p90", "p99")
TIMINGS = {"ttft_ms": "Time to first token", "tpot_ms": "Time per token", "latency_ms": "Whole request"}


class Sample(Struct):
    """Times are seconds since the start of the run."""

    due: float
    sent: float
    first_token: float | None = None
    end: float | None = None
    prompt_tokens: int = 0
    cached_tokens: int | None = None
    output_tokens: int = 0
    error: str | None = None


class Distribution(Struct, frozen=True):
    """In milliseconds."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Summary(Struct, frozen=True, kw_only=True):
    requests: int
    """Those that were due within the scored window."""
    failed: int
    """With the unanswered."""
    unanswered: int
    errors: dict[str, int]
    ttft_ms: Distribution | None
    tpot_ms: Distribution | None
    """Each request's mean time per output token after the first."""
    latency_ms: Distribution | None
    send_lag_ms: Distribution | None
    """How late the client itself sent requests."""
    requests_per_s: float
    prompt_tokens_per_s: float
    output_tokens_per_s: float
    hit_rate: float | None
    """The share of prompt tokens that were cached. None if no answer told."""


def summarize(samples: Sequence[Sample], start: float, end: float, now: float) -> Summary:
    """Scores the requests that were due from `start` on. Throughput counts answers that came by `end`.

    An unanswered request counts with the time that it has waited by `now`, so that a stalled server's
    figures are lower bounds rather than those of the lucky few.
    """
    scored = [sample for sample in samples if sample.due >= start]
    timed = [sample for sample in scored if sample.error is None]
    answered = [sample for sample in timed if sample.end is not None]
    errors = Counter(sample.error for sample in scored if sample.error is not None)
    if unanswered := len(timed) - len(answered):
        errors[UNANSWERED] = unanswered
    delivered = [s for s in samples if s.error is None and s.end is not None and start <= s.end <= end]
    seconds = end - start

    def until(moment: float | None, sample: Sample) -> float:
        return next(each for each in (moment, sample.end, now) if each is not None) - sample.sent

    return Summary(
        requests=len(scored),
        failed=errors.total(),
        unanswered=unanswered,
        errors=dict(errors.most_common(MAX_ERROR_KINDS)),
        ttft_ms=_distribution([until(sample.first_token, sample) for sample in timed]),
        tpot_ms=_distribution(
            [
                (until(sample.end, sample) - until(sample.first_token, sample)) / (sample.output_tokens - 1)
                for sample in timed
                if sample.output_tokens > 1 and sample.first_token is not None
            ]
        ),
        latency_ms=_distribution([until(sample.end, sample) for sample in timed]),
        send_lag_ms=_distribution([max(sample.sent - sample.due, 0.0) for sample in scored]),
        requests_per_s=len(delivered) / seconds,
        prompt_tokens_per_s=sum(sample.prompt_tokens for sample in delivered) / seconds,
        output_tokens_per_s=sum(sample.output_tokens for sample in delivered) / seconds,
        hit_rate=_hit_rate(answered),
    )


def figure_text(value: float | None) -> str:
    if value is None:
        return "n/a"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _distribution(seconds: list[float]) -> Distribution | None:
    if not seconds:
        return None
    values = np.array(seconds) * 1000
    return Distribution(float(values.mean()), *np.percentile(values, (50, 90, 99, 100)).tolist())


def _hit_rate(samples: list[Sample]) -> float | None:
    # Some servers leave `cached_tokens` out when it is 0, so those answers' prompts count too.
    cached = [sample.cached_tokens for sample in samples if sample.cached_tokens is not None]
    total = sum(sample.prompt_tokens for sample in samples)
    return sum(cached) / total if cached and total else None
