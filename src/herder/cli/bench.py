"""`herder bench`: the load tool."""

from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import herder
from herder.cli.outputs import check_outputs, write_output
from herder.cli.process import raise_open_files_limit, settle_garbage_collector
from herder.cli.terminal import one_line
from herder.core.errors import SetupError
from herder.core.extras import require_extra
from herder.core.paths import user_path
from herder.settings import bench
from herder.settings.bench import BenchSettings
from herder.settings.parse import config_files, parse_settings
from herder.settings.routing import RoutingSettings
from herder.settings.schema import flag_of

if TYPE_CHECKING:
    from herder.sim.load.results import Run

DESCRIPTION = """\
Sends a synthetic load or a trace to an OpenAI-compatible server, and measures it at the client.

  herder bench http://localhost:30000 --concurrency 32 --prompt-tokens 2000 --shared-prefix 0.8
  herder bench http://localhost:30000 --trace conversations/ --output herder.json
  herder bench --virtual --trace conversations/ --workers 500 --policy cache_aware
  herder bench --compare herder.json other.json --plot runs.png"""

POSITIONAL = ("url",)
PLOT_FORMATS = (".png", ".svg", ".pdf")
VIRTUAL_ONLY = (bench.VirtualSettings, RoutingSettings)
RUN_ONLY = (bench.WorkloadSettings, bench.LoadSettings, bench.SyntheticSettings, bench.ReplaySettings)


def main(argv: list[str]) -> int:
    settings = parse_settings(
        BenchSettings, argv, prog="herder bench", description=DESCRIPTION, positional=POSITIONAL
    )
    if settings.sim_flags:
        from herder.sim.load.choice import choose

        print(*choose(settings).workload.sim_flags())
        return 0
    _check_mode(settings)
    output, plot = (None if name is None else user_path(name) for name in (settings.output, settings.plot))
    check_outputs({"--output": output, "--plot": plot}, _inputs(settings, argv))
    if plot is not None:
        require_extra("plot")
        if plot.suffix.lower() not in PLOT_FORMATS:
            raise SetupError(f"--plot must end in one of {', '.join(PLOT_FORMATS)}")

    from herder.sim.load.baseline import load_baseline, regressions
    from herder.sim.load.results import load_run, saved_form

    baseline = None if settings.baseline is None else load_baseline(user_path(settings.baseline))
    runs = [load_run(user_path(path)) for path in settings.compare] + ([baseline] if baseline else [])
    run = _run(settings) if settings.virtual or settings.url else None
    if run is not None:
        runs.append(run)
    try:
        if run is not None and output is not None:
            write_output(output, saved_form(run))
    finally:
        _show(runs, plot)
    worse = regressions(baseline, run, settings.tolerance) if baseline and run else []
    for finding in worse:
        print(f"Regression. {finding}")
    return 1 if worse or (run is not None and run.summary.failed == run.summary.requests) else 0


def _check_mode(settings: BenchSettings) -> None:
    if settings.virtual:
        if settings.url:
            raise SetupError("give a URL or --virtual, not both")
        return
    if settings.url:
        _refuse(settings, VIRTUAL_ONLY, "needs --virtual; a server has its own setting for it")
    elif not settings.compare:
        raise SetupError("give a server's URL, --virtual or --compare; see `herder bench --help`")
    else:
        _refuse(settings, (*VIRTUAL_ONLY, *RUN_ONLY), "needs a URL or --virtual")
        if settings.output or settings.baseline is not None:
            raise SetupError(f"--{'output' if settings.output else 'baseline'} needs a URL or --virtual")


def _refuse(settings: BenchSettings, sections: Sequence[Any], reason: str) -> None:
    for section in sections:
        for field in fields(section):
            if getattr(settings, field.name) != field.default:
                raise SetupError(f"{flag_of(field.name)} {reason}")


def _inputs(settings: BenchSettings, argv: Sequence[str]) -> list[Path]:
    from herder.sim.load.trace_files import find_files

    runs = [user_path(name) for name in (*settings.compare, settings.baseline) if name is not None]
    traces = [] if settings.trace is None else find_files(user_path(settings.trace))
    return [*runs, *traces, *config_files(BenchSettings, argv, POSITIONAL)]


def _run(settings: BenchSettings) -> "Run":
    import uvloop
    from rich.console import Console

    from herder.sim.load.choice import choose
    from herder.sim.load.display import progress_bar
    from herder.sim.load.results import Run

    choice = choose(settings)
    workload = choice.workload
    load = {name: value for name, value in asdict(choice.recipe).items() if name != "engine"}
    setup: dict[str, Any] = {
        "herder": herder.__version__,
        "trace": settings.trace,
        "workers": settings.workers,
        "load": load,
    }
    settle_garbage_collector()
    with progress_bar(workload, Console(stderr=True)) as watch:
        if settings.virtual:
            from herder.sim.load.virtual import simulate

            label: str = settings.policy
            setup |= {
                "kv_events": settings.kv_events,
                "load_monitor_interval": settings.load_monitor_interval,
                "engine": asdict(workload.engine),
                "routing": {field.name: getattr(settings, field.name) for field in fields(RoutingSettings)},
            }
            summary = simulate(
                workload,
                settings,
                kv_events=settings.kv_events,
                load_interval=settings.load_monitor_interval,
                drain=settings.drain,
                watch=watch,
            )
        else:
            from herder.sim.load.endpoint import Endpoint
            from herder.sim.load.live import drive

            assert settings.url
            endpoint = Endpoint(
                settings.url, settings.api, settings.model, settings.api_key, settings.ignore_eos
            )
            label = endpoint.base.host_port_subcomponent or endpoint.address
            setup |= {"url": endpoint.address, "api": settings.api, "model": settings.model}
            raise_open_files_limit()
            summary = uvloop.run(drive(workload, endpoint, drain=settings.drain, watch=watch))
    return Run(
        label=settings.label or label, workload=choice.name, seed=settings.seed, summary=summary, setup=setup
    )


def _show(runs: "Sequence[Run]", plot: Path | None) -> None:
    from rich.console import Console

    from herder.sim.load.display import remarks, table
    from herder.sim.load.results import distinct_names

    names = [one_line(name) for name in distinct_names(runs)]
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(table([run.summary for run in runs], names))
    for run, name in zip(runs, names, strict=True):
        for remark in remarks(run.summary):
            console.print(
                one_line(f"{name}: {remark}" if len(runs) > 1 else remark), style="yellow", soft_wrap=True
            )
    if plot is not None:
        from herder.sim.load.plot import picture_of

        write_output(plot, picture_of(runs, names, plot.suffix[1:].lower()))
