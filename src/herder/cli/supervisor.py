"""Starts a worker process, restarts it when it dies, and ends it."""

import asyncio
import contextlib
import json
import logging
import os
import signal
import sys
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import asdict

from herder.core.errors import SetupError
from herder.settings.commands import WorkerCommandSettings

log = logging.getLogger(__name__)

# -P: a file in the user's working folder must not shadow a module.
WORKER_COMMAND = (sys.executable, "-P", "-m", "herder.cli.supervised")
FIRST_BACKOFF_SECS = 0.5
LONGEST_BACKOFF_SECS = 30
STABLE_SECS = 60
STOP_SECS = 5


class Supervisor:
    def __init__(
        self,
        settings: WorkerCommandSettings,
        *,
        environ: Mapping[str, str],
        startup_timeout: float,
        command: Sequence[str] = WORKER_COMMAND,
    ) -> None:
        self._settings = settings
        self._environ = dict(environ)
        self._startup_timeout = startup_timeout
        self._command = command
        self.started = asyncio.Event()

    async def run(self) -> None:
        """Runs until it is cancelled. Raises `SetupError` if the worker's first start fails."""
        backoff = FIRST_BACKOFF_SECS
        while True:
            try:
                async with self._process() as process:
                    await self._until_ready(process)
                    if self.started.is_set():
                        log.info("the worker on port %d is back", self._settings.port)
                    self.started.set()
                    ready_at = time.monotonic()
                    cause = _ending(await process.wait())
                if time.monotonic() - ready_at > STABLE_SECS:
                    backoff = FIRST_BACKOFF_SECS
            except SetupError as error:
                if not self.started.is_set():
                    raise
                cause = f"did not start ({error})"
            log.warning(
                "the worker on port %d %s; restarting it in %g s", self._settings.port, cause, backoff
            )
            await asyncio.sleep(backoff)
            backoff = min(backoff * 2, LONGEST_BACKOFF_SECS)

    @contextlib.asynccontextmanager
    async def _process(self) -> AsyncIterator[asyncio.subprocess.Process]:
        pipe = asyncio.subprocess.PIPE
        try:
            # In its own session the worker misses the terminal's Ctrl-C, and so outlives the drain.
            process = await asyncio.create_subprocess_exec(
                *self._command, stdin=pipe, stdout=pipe, env=self._environ, start_new_session=True
            )
        except OSError as error:
            raise SetupError(f"cannot start a worker process: {error}") from None
        try:
            assert process.stdin is not None
            process.stdin.write(json.dumps(asdict(self._settings)).encode() + b"\n")
            yield process
        finally:
            await _stop(process)

    async def _until_ready(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout is not None
        try:
            async with asyncio.timeout(self._startup_timeout or None):
                line = await process.stdout.readline()
                if not line:
                    raise SetupError(f"the worker {_ending(await process.wait())} before it was ready")
        except TimeoutError:
            raise SetupError(
                f"the worker was not ready after {self._startup_timeout:g} s; "
                "raise --worker-startup-timeout-secs"
            ) from None
        if error := json.loads(line).get("error"):
            raise SetupError(error)


async def _stop(process: asyncio.subprocess.Process) -> None:
    try:
        with contextlib.suppress(ProcessLookupError, TimeoutError):
            process.terminate()
            await asyncio.wait_for(process.wait(), STOP_SECS)
    finally:
        # The whole group, for whatever the worker started.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        if process.stdin is not None:
            process.stdin.close()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), STOP_SECS)


def _ending(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed (SIGKILL, as when memory runs out)"
    if status < 0:
        return f"was killed ({signal.strsignal(-status)})"
    return f"exited with status {status}"
