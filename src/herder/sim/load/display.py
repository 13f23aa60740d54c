"""The progress bar, and the table of results."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text

from herder.sim.load.player import Player
from herder.sim.load.stats import STATISTICS, TIMINGS, Summary, figure_text
from herder.sim.load.workload import Workload

REDRAW_INTERVAL = 0.25
NOTABLE_LAG_MS = 50


@contextlib.contextmanager
def progress_bar(workload: Workload, console: Console) -> Iterator[Callable[[Player], None]]:
    columns = (TextColumn("{task.description:10}"), BarColumn(20), TextColumn("{task.fields[counts]}"))
    with Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal
    ) as progress:
        task = progress.add_task("starting", total=workload.duration, counts="")
        drawn = 0.0

        def watch(player: Player) -> None:
            nonlocal drawn
            if time.monotonic() - drawn < REDRAW_INTERVAL:
                return
            drawn, now = time.monotonic(), player.now()
            phase = (
                "warming up"
                if now < workload.warmup
                else "scoring"
                if now < workload.duration
                else "draining"
            )
            counts = (
                f"{now:.0f}/{workload.duration:.0f} s, {len(player.samples):,} sent, "
                f"{player.in_flight:,} open, {player.errors:,} failed"
            )
            progress.update(task, completed=now, description=phase, counts=counts, refresh=True)

        yield watch


def table(summaries: Sequence[Summary], names: Sequence[str]) -> Table:
    result = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False)
    result.add_column(no_wrap=True)
    result.add_column(no_wrap=True)
    for name in names:
        result.add_column(Text(name), justify="right", overflow="fold")

    def row(title: str, detail: str, cell: Callable[[Summary], float | None]) -> None:
        result.add_row(title, detail, *(figure_text(cell(summary)) for summary in summaries))

    for field, title in TIMINGS.items():
        for name in STATISTICS:
            values = (getattr(getattr(summary, field), name, None) for summary in summaries)
            result.add_row(f"{title}, ms" if name == STATISTICS[0] else "", name, *map(figure_text, values))
        result.add_section()
    row("Throughput, a second", "requests", lambda each: each.requests_per_s)
    row("", "prompt tokens", lambda each: each.prompt_tokens_per_s)
    row("", "output tokens", lambda each: each.output_tokens_per_s)
    row("Cache hit rate, %", "", lambda each: None if each.hit_rate is None else 100 * each.hit_rate)
    row("Requests", "scored", lambda each: each.requests)
    row("", "failed", lambda each: each.failed)
    return result


def remarks(summary: Summary) -> Iterator[str]:
    """What a reader must know to trust the figures."""
    for error, count in summary.errors.items():
        yield f"{count:,} failed: {error}"
    if summary.unanswered:
        yield "unanswered requests count with the time that they had waited, so the times are lower bounds"
    if not summary.requests:
        yield "no request started in the scored window; try a longer --duration or a shorter --warmup"
    if summary.send_lag_ms is not None and (lag := summary.send_lag_ms.p99) > NOTABLE_LAG_MS:
        yield f"the client fell behind and sent 1% of the requests over {lag:.0f} ms late; it needs more CPU"
