"""Whether a run is worse than a saved one."""

from pathlib import Path

import msgspec

from herder.core.errors import SetupError
from herder.sim.load.results import Run, load_run
from herder.sim.load.stats import TIMINGS

LEAST_SLOWER_MS = 1
"""Smaller differences are noise, whatever their share."""
STATISTICS = ("p50", "p99")


def load_baseline(path: Path) -> Run:
    run = load_run(path)
    if run.summary.failed >= run.summary.requests:
        raise SetupError(f"{path} holds no answered request, so it is no baseline")
    return run


def regressions(baseline: Run, run: Run, tolerance: float) -> list[str]:
    loads = {
        msgspec.json.encode((each.workload, each.setup.get("load")), order="sorted")
        for each in (baseline, run)
    }
    if len(loads) > 1:
        return ["The baseline was run with another workload, so the two cannot be compared"]
    old, new = baseline.summary, run.summary
    found = []
    if new.failed * old.requests > old.failed * new.requests or not new.requests:
        found.append(
            f"Failed requests: {new.failed} of {new.requests}, against {old.failed} of {old.requests}"
        )
    for name, title in TIMINGS.items():
        for statistic in STATISTICS if getattr(old, name) else ():
            before, now = getattr(getattr(old, name), statistic), getattr(getattr(new, name), statistic, None)
            if now is None or now > max(before * (1 + tolerance), before + LEAST_SLOWER_MS):
                found.append(f"{title}, {statistic}: {now or 0:.1f} ms, against {before:.1f}")
    for title, before, now in (
        ("Output tokens a second", old.output_tokens_per_s, new.output_tokens_per_s),
        ("Cache hit rate", old.hit_rate or 0, new.hit_rate or 0),
    ):
        if now < before * (1 - tolerance):
            found.append(f"{title}: {now:.3g}, against {before:.3g}")
    return found
