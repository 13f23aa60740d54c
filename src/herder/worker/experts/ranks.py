"""Starts and watches the processes of a worker's ranks. `rank.py` is what each runs."""

import asyncio
import logging
import os
import sys
import tempfile
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, fields
from typing import Literal

import msgspec

from herder.core.errors import SetupError
from herder.settings.worker import EngineSettings
from herder.worker.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

# -P: a file in the user's working folder must not shadow a module.
COMMAND = (sys.executable, "-P", "-m", "herder.worker.experts.rank")
BLAME_SECS = 2
"""A rank's death fails the others' step, and their reports of that can come before the news of its end."""


@dataclass(frozen=True, kw_only=True)
class Orders:
    """A line of JSON on a rank's standard input. When that input ends, the worker is gone."""

    rank: int
    model: tuple[str, str, bool]
    """The fields of a `Checkpoint`."""
    settings: EngineSettings
    log_level: int
    folder: str
    """Private to the worker, for its sockets."""
    bell: int
    other_bells: tuple[int, ...]


@dataclass(frozen=True)
class Report:
    """A line of JSON on a rank's standard output."""

    kind: Literal["log", "ready", "closed", "failed"]
    text: str = ""
    level: int = logging.INFO


class Ranks:
    def __init__(self, size: int) -> None:
        self.addresses = [""] * size
        self.failure: str | None = None
        self.closed = asyncio.Event()
        """Set when any rank stops taking requests."""
        self._started = asyncio.Event()
        self._watchers: dict[Process, asyncio.Task[None]] = {}
        self._killed = False

    def close(self) -> None:
        """Each rank turns unhealthy, but goes on stepping, since open requests need all of them."""
        self.closed.set()
        for process in self._watchers:
            with suppress(ProcessLookupError):
                process.terminate()

    def kill(self) -> None:
        self._killed = True
        self._started.set()
        self.closed.set()
        for process in self._watchers:
            with suppress(ProcessLookupError):
                process.kill()

    @classmethod
    @asynccontextmanager
    async def running(cls, checkpoint: Checkpoint, settings: EngineSettings) -> AsyncIterator["Ranks"]:
        ranks = cls(settings.expert_parallel_size)
        with tempfile.TemporaryDirectory(prefix="herder-", ignore_cleanup_errors=True) as folder:
            try:
                await ranks._start(checkpoint, settings, folder)
                await ranks._started.wait()
                if not ranks.failure:
                    yield ranks
            finally:
                ranks.kill()
                await asyncio.gather(*ranks._watchers.values())
        if ranks.failure:
            raise SetupError(ranks.failure)

    async def _start(self, checkpoint: Checkpoint, settings: EngineSettings, folder: str) -> None:
        settings = EngineSettings(
            **{each.name: getattr(settings, each.name) for each in fields(EngineSettings)}
        )
        pipes = [os.pipe() for _ in self.addresses]
        try:
            for rank, (bell, _) in enumerate(pipes):
                orders = Orders(
                    rank=rank,
                    model=(checkpoint.name, str(checkpoint.folder), checkpoint.on_hub),
                    settings=settings,
                    log_level=logger.getEffectiveLevel(),
                    folder=folder,
                    bell=bell,
                    other_bells=tuple(ringing for other, ringing in pipes if other != bell),
                )
                # In a session of its own, a rank gets no Ctrl-C.
                process = await asyncio.create_subprocess_exec(
                    *COMMAND,
                    stdin=PIPE,
                    stdout=PIPE,
                    pass_fds=(bell, *orders.other_bells),
                    start_new_session=True,
                )
                self._watchers[process] = asyncio.create_task(self._watch(rank, process))
                assert process.stdin
                process.stdin.write(msgspec.json.encode(orders) + b"\n")
        finally:
            for descriptor in (end for pipe in pipes for end in pipe):
                os.close(descriptor)

    async def _watch(self, rank: int, process: Process) -> None:
        assert process.stdout
        async for line in process.stdout:
            # A rank that is killed may leave half a line.
            with suppress(msgspec.DecodeError):
                self._heed(rank, msgspec.json.decode(line, type=Report))
        status = await process.wait()
        self._fail(f"Rank {rank} ended with {f'signal {-status}' if status < 0 else f'status {status}'}")

    def _heed(self, rank: int, report: Report) -> None:
        match report.kind:
            case "log":
                logger.log(report.level, "Rank %d: %s", rank, report.text)
            case "ready":
                self.addresses[rank] = report.text
                if all(self.addresses):
                    self._started.set()
            case "closed":
                self.closed.set()
            case "failed" if all(self.addresses) and not self._killed:
                self.failure = self.failure or report.text
                asyncio.get_running_loop().call_later(BLAME_SECS, self.kill)
            case "failed":
                self._fail(report.text)

    def _fail(self, reason: str) -> None:
        """The others may be waiting for that rank in a collective, which on a GPU only a kill ends."""
        if not self._killed:
            self.failure = reason
            self.kill()
