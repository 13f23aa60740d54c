"""`herder worker`: the built-in engine alone."""

import os
import sys
from collections.abc import Callable, Sequence

from herder.cli.logs import logging_to
from herder.cli.process import raise_open_files_limit
from herder.core.extras import require_extra
from herder.settings.commands import WorkerCommandSettings
from herder.settings.parse import parse_settings
from herder.settings.worker import WorkerSettings

DESCRIPTION = """\
Runs the built-in engine as a worker that speaks vLLM's gRPC protocol.

  herder worker HuggingFaceTB/SmolLM2-135M-Instruct --port 50051
  herder launch --worker-urls grpc://127.0.0.1:50051"""


def main(argv: list[str]) -> int:
    warnings: list[str] = []
    settings = parse_settings(
        WorkerCommandSettings,
        argv,
        prog="herder worker",
        description=DESCRIPTION,
        positional=("model",),
        warn=warnings.append,
    )

    def announce(url: str) -> None:
        print(f"Worker ready at {url}", flush=True)

    run_worker(settings.model_path, settings, announce, warnings)
    return 0


def run_worker(
    model: str, settings: WorkerSettings, ready: Callable[[str], None], warnings: Sequence[str] = ()
) -> None:
    require_extra("worker")
    raise_open_files_limit()
    if settings.log_json or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # They would break the log's lines.
    with logging_to(settings, stem="herder-worker", warnings=warnings):
        from herder.worker.serve import run

        run(model, settings, ready)
