"""The process that `herder serve` starts for each worker.

It reads its settings as one JSON line on standard input, and reports on standard output, in one JSON line,
that it is ready or why it cannot start. When standard input ends, the parent is gone.
"""

import json
import os
import signal
import sys
import threading

from herder.cli.worker import run_worker
from herder.core.errors import SetupError
from herder.settings.commands import WorkerCommandSettings


def main() -> int:
    line = sys.stdin.buffer.readline()
    if not line:
        return 1
    threading.Thread(target=_die_with_parent, name="parent-watch", daemon=True).start()
    values = {name: tuple(v) if isinstance(v, list) else v for name, v in json.loads(line).items()}
    settings = WorkerCommandSettings(**values)  # type: ignore[arg-type]
    reports = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a library prints is no report.

    def report(**fields: str) -> None:
        os.write(reports, json.dumps(fields).encode() + b"\n")

    try:
        run_worker(settings.model_path, settings, lambda url: report(url=url))
    except SetupError as error:
        report(error=str(error)[:4096])
        return 1
    return 0


def _die_with_parent() -> None:
    # The kernel closes the pipe however the parent ends, so this covers SIGKILL, on any Unix.
    while os.read(sys.stdin.fileno(), 4096):
        pass
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(main())
