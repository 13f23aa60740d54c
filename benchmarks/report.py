"""The table and the JSON file."""

import json
import math
import os
import platform
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

import herder
from benchmarks.case import Figure, Options

VERDICTS = {True: Text("pass", "green"), False: Text("FAIL", "bold red"), None: Text("")}
WIDTH_IN_A_FILE = 140


@dataclass(frozen=True)
class Outcome:
    case: str
    figures: Sequence[Figure] = ()
    error: str | None = None

    @property
    def passed(self) -> bool:
        return self.error is None and all(figure.passed is not False for figure in self.figures)


def show(outcome: Outcome) -> None:
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = WIDTH_IN_A_FILE
    if outcome.error is not None:
        console.print(VERDICTS[False], f"{outcome.case}: {outcome.error}")
        return
    columns = list(dict.fromkeys(name for figure in outcome.figures for name in figure.samples))
    table = Table(outcome.case, "unit", *columns, "ratio", "target", "", box=box.SIMPLE_HEAD)
    for figure in outcome.figures:
        values = [_spread(figure, name) if name in figure.samples else "" for name in columns]
        ratio = "" if figure.ratio is None else f"{figure.ratio:.2f}"
        table.add_row(figure.name, figure.unit, *values, ratio, _target(figure), VERDICTS[figure.passed])
    console.print(table)


def _spread(figure: Figure, name: str) -> str:
    samples, median = figure.samples[name], _number(figure.medians[name])
    if min(samples) == max(samples):
        return median
    return f"{median} ({_number(min(samples))}-{_number(max(samples))})"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _target(figure: Figure) -> str:
    targets = (
        (figure.max_ratio, f"≤ {{:g}}x {figure.baseline}"),
        (figure.min_ratio, f"≥ {{:g}}x {figure.baseline}"),
        (figure.max_value, "≤ {:g}"),
        (figure.min_value, "≥ {:g}"),
    )
    return ", ".join(text.format(limit) for limit, text in targets if limit is not None)


def save(outcomes: Sequence[Outcome], options: Options, folder: Path) -> Path:
    now = datetime.now(UTC)
    report = {
        "time": now.isoformat(timespec="seconds"),
        "herder": herder.__version__,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cores": os.cpu_count(),
        "rounds": options.rounds,
        "cases": {
            outcome.case: {
                "passed": outcome.passed,
                "error": outcome.error,
                "figures": [
                    asdict(each) | {"medians": each.medians, "ratio": each.ratio, "passed": each.passed}
                    for each in outcome.figures
                ],
            }
            for outcome in outcomes
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{now:%Y%m%d-%H%M%S}.json"
    path.write_text(json.dumps(report, indent=2) + "\n")
    return path


def percentile(values: Sequence[float], share: float) -> float:
    """By nearest rank."""
    return sorted(values)[math.ceil(len(values) * share / 100) - 1]
