"""A picture that compares runs."""

from collections.abc import Sequence
from io import BytesIO

from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from herder.sim.load.results import Run
from herder.sim.load.stats import STATISTICS, TIMINGS, figure_text


def picture_of(runs: Sequence[Run], names: Sequence[str], file_format: str) -> bytes:
    picture = BytesIO()
    with rc_context({"text.parse_math": False}):
        _draw(runs, names).savefig(picture, format=file_format, dpi=110)
    return picture.getvalue()


def _draw(runs: Sequence[Run], names: Sequence[str]) -> Figure:
    figure = Figure(figsize=(13, 3.2 + 1.15 * len(runs)), layout="constrained")
    top, bottom = figure.subplots(2, 3, height_ratios=(len(STATISTICS), 1.3))
    summaries = [run.summary for run in runs]
    for axes, (field, title) in zip(top, TIMINGS.items(), strict=True):
        values = [[getattr(getattr(each, field), name, None) for name in STATISTICS] for each in summaries]
        _bars(axes, f"{title}, ms", STATISTICS, values)
    totals: dict[str, list[float | None]] = {
        "Output tokens a second": [each.output_tokens_per_s for each in summaries],
        "Cache hit rate, %": [None if each.hit_rate is None else 100 * each.hit_rate for each in summaries],
        "Failed requests, %": [100 * each.failed / max(each.requests, 1) for each in summaries],
    }
    for axes, (title, figures) in zip(bottom, totals.items(), strict=True):
        _bars(axes, title, [""], [[value] for value in figures])
    patches = [Patch(color=_colour(index)) for index in range(len(runs))]
    figure.legend(patches, names, loc="outside lower center", ncols=min(len(runs), 4), frameon=False)
    figure.suptitle(", ".join(dict.fromkeys(run.workload for run in runs)), fontweight="bold")
    return figure


def _bars(axes: Axes, title: str, groups: Sequence[str], runs: Sequence[Sequence[float | None]]) -> None:
    height = 0.82 / len(runs)
    for index, values in enumerate(runs):
        places = [group + (index - (len(runs) - 1) / 2) * height for group in range(len(groups))]
        bars = axes.barh(places, [value or 0 for value in values], height, color=_colour(index))
        axes.bar_label(bars, [figure_text(value) for value in values], padding=3, fontsize=9)
    axes.set_title(title, loc="left", fontsize=11)
    axes.set_yticks(range(len(groups)), groups)
    axes.set_xticks([])
    axes.set_xlim(0, 1.18 * max(value or 0 for values in runs for value in values) or 1)
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _colour(index: int) -> tuple[float, float, float, float]:
    return colormaps["tab10"](index % 10)
