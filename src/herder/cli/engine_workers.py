"""Another engine's workers, as `herder serve --backend` starts them."""

import asyncio
import contextlib
import os
import shutil
import subprocess
import sys
from asyncio.subprocess import Process
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from herder.cli.seats import engine_environ, loopback_variables, url_of
from herder.cli.supervisor import Program, tethered
from herder.core.errors import SetupError, WorkerError
from herder.core.paths import user_path
from herder.engines.launchers.base import Launcher, Seat
from herder.engines.urls import parse_worker_url
from herder.fleet.health import within
from herder.fleet.registry import Fleet
from herder.settings.commands import ServeSettings

_POLL_SECS = 0.2
_CHECK_SECS = 5
_LOOK_SECS = 60
_LOOK = """\
import importlib.util, sys
sys.path = [entry for entry in sys.path if entry]
print("herder", sys.version_info >= (3, 11), *(n for n in sys.argv[1:] if not importlib.util.find_spec(n)))"""


def engine_programs(
    settings: ServeSettings, launcher: Launcher, seats: Sequence[Seat], fleet: Fleet
) -> list[Program]:
    python = _interpreter(settings.engine_python, launcher)
    start = [str(python), *_options(python, launcher), "-m"]
    # As an activated environment would: engines call its compilers and tools by name.
    path = {"PATH": os.pathsep.join([str(python.parent), *os.get_exec_path()])}
    shared = loopback_variables(settings, launcher.host_variable) | {"PYTHONUNBUFFERED": "1"}
    programs = []
    for index, seat in enumerate(seats):
        invocation = launcher.invocation(seat)
        own = engine_environ(os.environ, index, len(seats), launcher.gpus)
        programs.append(
            Program(
                command=tethered([*start, *invocation.words]),
                environ=shared | invocation.variables | own | path,
                until_ready=partial(_until_it_answers, fleet, url_of(seat, launcher.mode)),
            )
        )
    return programs


def _interpreter(given: str | None, launcher: Launcher) -> Path:
    """Links are not followed, since an environment's Python is a link that leads out of it."""
    if given is None:
        return Path(sys.executable)
    path = user_path(given)
    if path.is_dir():
        path /= "bin/python" if (path / "bin").is_dir() else "python"
    elif (found := shutil.which(path)) and path.name == launcher.package:
        path = Path(found).with_name("python")
    if not (found := shutil.which(path)):
        raise SetupError(f"--engine-python: there is no program {path}")
    return Path(found).absolute()


def _options(python: Path, launcher: Launcher) -> list[str]:
    """Looks for the engine's packages without importing them, which would take many seconds."""
    try:
        command = [str(python), "-c", _LOOK, *launcher.packages]
        said = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_LOOK_SECS
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        said = b""
    _, answered, findings = said.decode(errors="replace").rpartition("herder ")
    if not answered:
        raise SetupError(f"--engine-python: {python} does not run as a Python interpreter")
    recent, *missing = findings.split()
    if missing:
        raise SetupError(
            f"{missing[0].replace('_', '-')} is not installed for {python}; install it there, "
            f"or name {launcher.title}'s environment in --engine-python"
        )
    # A file in the user's working folder must not shadow a module.
    return ["-P"] if recent == "True" else []


async def _until_it_answers(fleet: Fleet, url: str, _: Process) -> None:
    """Asks the engine itself: after a restart, the fleet may not have noticed that it was gone."""
    address = parse_worker_url(url)
    while True:
        for member in list(fleet.members.values()):
            if member.engine and replace(member.worker.address, rank=None) == address:
                with contextlib.suppress(WorkerError):
                    return await within(_CHECK_SECS, member.engine.check_health())
                member.check_now.set()
        await asyncio.sleep(_POLL_SECS)
