"""The process that `herder serve` starts for each worker."""

import sys
from collections.abc import Callable
from typing import Any

from herder.cli.child import run_child
from herder.cli.worker import run_worker
from herder.settings.commands import WorkerCommandSettings


def _run(values: dict[str, Any], ready: Callable[[], None]) -> None:
    settings = WorkerCommandSettings(**values)
    run_worker(settings.model_path, settings, lambda _: ready())


if __name__ == "__main__":
    sys.exit(run_child(_run))
