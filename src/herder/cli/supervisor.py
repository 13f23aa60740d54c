"""Starts a process, restarts it when it dies, and ends it."""

import asyncio
import contextlib
import logging
import os
import signal
import time
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn, Self

from herder.core.errors import SetupError
from herder.core.racing import first_to_end

log = logging.getLogger(__name__)

FIRST_BACKOFF_SECS = 0.5
LONGEST_BACKOFF_SECS = 30
STABLE_SECS = 60
STOP_SECS = 10

# The kernel closes the pipe however the parent ends, so this covers SIGKILL too, on any Unix.
_TETHER = 'exec 3<&0; (read -r _ <&3; kill -s KILL -- -$$) >/dev/null 2>&1 & exec "$@" </dev/null 3<&- >&2'


@dataclass(frozen=True, kw_only=True)
class Program:
    command: Sequence[str]
    environ: Mapping[str, str]
    greeting: bytes = b""
    """For its standard input, which stays open while the parent lives."""
    until_ready: Callable[[Process], Coroutine[object, object, None]]
    descriptors: Sequence[int] = ()
    stop_secs: float = STOP_SECS


def tethered(command: Sequence[str]) -> list[str]:
    """Makes a program that knows nothing of Herder die with it, and print to standard error."""
    return ["/bin/sh", "-c", _TETHER, "herder", *command]


class Supervisor:
    def __init__(self, name: str, program: Program, startup_timeout: float) -> None:
        self._name = name
        self._program = program
        self._startup_timeout = startup_timeout
        self.started = asyncio.Event()

    async def run(self, after: "Supervisor | None" = None) -> None:
        """Runs until it is cancelled. Raises `SetupError` if the first start fails."""
        if after:
            await after.started.wait()
        backoff = FIRST_BACKOFF_SECS
        while True:
            try:
                async with _running(self._program) as process:
                    await self._until_ready(process)
                    if self.started.is_set():
                        log.info("%s is back", self._name)
                    self.started.set()
                    ready_at = time.monotonic()
                    cause = ending(await process.wait())
                if time.monotonic() - ready_at > STABLE_SECS:
                    backoff = FIRST_BACKOFF_SECS
            except SetupError as error:
                if not self.started.is_set():
                    raise
                cause = f"did not start ({error})"
            log.warning("%s %s; restarting it in %g s", self._name, cause, backoff)
            await asyncio.sleep(backoff)
            backoff = min(backoff * 2, LONGEST_BACKOFF_SECS)

    async def _until_ready(self, process: Process) -> None:
        async def until_dead() -> None:
            status = await process.wait()
            await asyncio.sleep(FIRST_BACKOFF_SECS)  # Its own account of the cause may still be in the pipe.
            raise SetupError(f"{self._name} {ending(status)} before it was ready")

        try:
            async with asyncio.timeout(self._startup_timeout or None):
                await first_to_end(self._program.until_ready(process), until_dead())
        except TimeoutError:
            raise SetupError(
                f"{self._name} was not ready after {self._startup_timeout:g} s; "
                "raise --worker-startup-timeout-secs"
            ) from None


class Crew:
    """Supervisors side by side. Leaving the scope stops their processes; a cancel meanwhile kills them."""

    def __init__(self) -> None:
        self.members: Sequence[Supervisor] = ()
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def start(self, members: Sequence[Supervisor]) -> None:
        """One starts before the rest, so that a download or a failure happens once."""
        self.members = first, *rest = members
        self._tasks = [asyncio.create_task(run) for run in (first.run(), *(one.run(first) for one in rest))]

    async def until_failed(self) -> NoReturn:
        """Raises the `SetupError` of a member whose first start fails."""
        ended, _ = await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
        raise ended.pop().exception() or asyncio.CancelledError()


@contextlib.asynccontextmanager
async def _running(program: Program) -> AsyncIterator[Process]:
    try:
        # In its own session the process misses the terminal's Ctrl-C, and so outlives the drain.
        process = await asyncio.create_subprocess_exec(
            *program.command,
            stdin=PIPE,
            stdout=PIPE,
            env=dict(program.environ),
            start_new_session=True,
            pass_fds=program.descriptors,
        )
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot start a process: {error}") from None
    try:
        assert process.stdin is not None
        process.stdin.write(program.greeting)
        yield process
    finally:
        await _stop(process, program.stop_secs)


async def _stop(process: Process, stop_secs: float) -> None:
    try:
        with contextlib.suppress(ProcessLookupError, TimeoutError):
            process.terminate()
            await asyncio.wait_for(process.wait(), stop_secs)
    finally:
        # The whole group, for whatever the worker started.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        if process.stdin is not None:
            process.stdin.close()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), STOP_SECS)


def ending(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed (SIGKILL, as when memory runs out)"
    if status < 0:
        return f"was killed ({signal.strsignal(-status)})"
    return f"exited with status {status}"
