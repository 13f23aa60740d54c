"""How a supervised Herder process hears from its parent, and answers.

It reads one JSON line on standard input, and reports on standard output, in one JSON line, that it is ready
or why it cannot start. When standard input ends, the parent is gone.
"""

import asyncio
import json
import os
import signal
import sys
import threading
from asyncio.subprocess import Process
from collections.abc import Callable
from typing import Any

from herder.core.errors import SetupError


def command_of(module: str) -> tuple[str, ...]:
    # -P: a file in the user's working folder must not shadow a module.
    return sys.executable, "-P", "-m", module


def greeting(**fields: object) -> bytes:
    return json.dumps(fields).encode() + b"\n"


async def until_reported(process: Process) -> None:
    assert process.stdout is not None
    if not (line := await process.stdout.readline()):
        await asyncio.Future()  # The supervisor will say how it ended.
    if error := json.loads(line).get("error"):
        raise SetupError(error)


def run_child(run: Callable[[dict[str, Any], Callable[[], None]], object]) -> int:
    """`run` gets the greeting's fields, and a function to call once it is ready."""
    if not (line := sys.stdin.buffer.readline()):
        return 1
    threading.Thread(target=_die_with_parent, name="parent-watch", daemon=True).start()
    reports = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a library prints is no report.

    def report(**fields: str) -> None:
        os.write(reports, greeting(**fields))

    try:
        run(json.loads(line, object_hook=_with_tuples), report)
    except SetupError as error:
        report(error=str(error)[:4096])
        return 1
    return 0


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}


def _die_with_parent() -> None:
    # The kernel closes the pipe however the parent ends, so this covers SIGKILL, on any Unix.
    while os.read(sys.stdin.fileno(), 4096):
        pass
    os.killpg(os.getpid(), signal.SIGKILL)
