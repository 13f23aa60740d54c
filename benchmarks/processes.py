"""Starts and stops what a benchmark measures: a gateway, and simulated workers in a process of their own.

async with workers("--workers", "8", *engine_flags(model)) as fleet, gateway("smg", fleet.urls) as smg:
    await fleet.control("warm-up")
    ...  # Send requests to `smg.url`.
"""

import asyncio
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from herder.core.errors import SetupError
from herder.sim.engine import EngineModel

GATEWAYS = ("herder", "smg")
MODEL = "sim"
HERDER = (sys.executable, "-m", "herder")
SMG_AT_ITS_BEST = ("--log-level", "warn", "--tokenizer-cache-enable-l0", "--tokenizer-cache-enable-l1")
START_SECONDS = 120
STOP_SECONDS = 3
POLL_SECONDS = 0.02


class Process:
    """A command and everything that it starts."""

    def __init__(self, command: Sequence[str], log: Path) -> None:
        self.command = command
        self.log = log
        self.started = time.monotonic()
        # The caller's own HERDER_* variables would change the settings that are measured.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HERDER_")}
        environment["XDG_DATA_HOME"] = str(log.parent)
        with log.open("wb") as output:
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                start_new_session=True,
            )
        self.pid = self._child.pid

    def cpu_seconds(self) -> float:
        """User and system time, with that of children that have ended."""
        return self._total(lambda member: sum(member.cpu_times()[:4]))

    def peak_bytes(self) -> float:
        """The sum of each process's own peak resident size; off Linux, of its present size."""

        def peak(member: psutil.Process) -> float:
            with suppress(OSError, IndexError):
                return 1024 * int(
                    Path(f"/proc/{member.pid}/status").read_text().split("VmHWM:")[1].split()[0]
                )
            return member.memory_info().rss

        return self._total(peak)

    def _total(self, measure: Callable[[psutil.Process], float]) -> float:
        self._check_alive()
        root, total = psutil.Process(self.pid), 0.0
        for member in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += measure(member)
        return total

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    async def until(self, ready: Callable[[], Awaitable[object]], seconds: float = START_SECONDS) -> None:
        try:
            async with asyncio.timeout(seconds):
                while not await ready():
                    self._check_alive()
                    await asyncio.sleep(POLL_SECONDS)
        except TimeoutError:
            raise self._failure(f"was not ready in {seconds} s") from None

    def _check_alive(self) -> None:
        if (status := self._child.poll()) is not None:
            raise self._failure(f"ended with status {status}")

    def _failure(self, what: str) -> SetupError:
        return SetupError(f"`{' '.join(self.command)}` {what}. Its last output:\n{self.output()[-2000:]}")

    def stop(self) -> None:
        self._child.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(STOP_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._child.wait()


@asynccontextmanager
async def running(command: Sequence[str]) -> AsyncIterator[tuple[Process, aiohttp.ClientSession]]:
    with tempfile.TemporaryDirectory(prefix="herder-bench-") as folder:
        process = Process(command, Path(folder, "output"))
        try:
            async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=30)) as session:
                yield process, session
        finally:
            process.stop()


@dataclass(frozen=True)
class Workers:
    urls: list[str]
    process: Process
    _control_url: str
    _session: aiohttp.ClientSession

    async def control(self, action: str, which: int | str = "all") -> None:
        """The actions are those of `herder.sim.control`, such as `warm-up`."""
        async with self._session.post(f"{self._control_url}/workers/{which}/{action}") as response:
            response.raise_for_status()

    async def stats(self) -> list[dict[str, Any]]:
        """For each worker: `running`, `kv_subscribers`, `load`, and its engine's `totals`."""
        async with self._session.get(f"{self._control_url}/stats", raise_for_status=True) as response:
            return list((await response.json())["workers"])


@asynccontextmanager
async def workers(*flags: str) -> AsyncIterator[Workers]:
    """Takes the flags of `herder sim`."""
    async with running([*HERDER, "sim", "--control-port", "0", *flags]) as (process, session):

        def announced(start: str) -> list[str]:
            whole_lines = process.output().split("\n")[:-1]
            return next((line[len(start) :].split() for line in whole_lines if line.startswith(start)), [])

        async def ready() -> list[str]:
            return announced("Workers ready at")

        await process.until(ready)
        yield Workers(await ready(), process, announced("Control at")[0], session)


def engine_flags(model: EngineModel) -> list[str]:
    values = {
        "block-size": model.block_size,
        "cache-blocks": model.cache_blocks,
        "wait-for-blocks": str(model.wait_for_blocks).lower(),
        "max-running": model.max_running,
        "prefill-rate": model.prefill_rate,
        "step-ms": model.step * 1000,
        "slowdown": model.slowdown,
        "prefill-drag": model.prefill_drag,
        "warm-up-secs": model.warm_up,
        "warm-up-speedup": model.warm_up_speedup,
    }
    return [
        f"--{name}={0 if value == math.inf else value}" for name, value in values.items() if value is not None
    ]


@dataclass(frozen=True)
class Gateway:
    name: str
    url: str
    process: Process
    ready_seconds: float
    """From its start until it listed all workers as healthy and answered a chat request."""


def launcher(name: str) -> list[str]:
    if name == "herder":
        return [*HERDER, "launch"]
    if binary := shutil.which(os.environ.get("HERDER_SMG") or "smg"):
        return [binary, "launch", *SMG_AT_ITS_BEST]
    raise SetupError(
        "SMG was not found: `pip install smg==1.13.0` elsewhere, and set HERDER_SMG to its `smg`"
    )


@asynccontextmanager
async def gateway(name: str, worker_urls: Sequence[str], *flags: str) -> AsyncIterator[Gateway]:
    """Both gateways take the same flags. Each loads the tokenizer that its workers name."""
    port, metrics_port = free_ports(2)
    url = f"http://127.0.0.1:{port}"
    command = [*launcher(name), "--host", "127.0.0.1", "--port", str(port), "--worker-urls", *worker_urls]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(metrics_port), *flags]
    async with running(command) as (process, session):
        await process.until(lambda: _serves(session, url, len(worker_urls)))
        yield Gateway(name, url, process, time.monotonic() - process.started)


async def _serves(session: aiohttp.ClientSession, url: str, worker_count: int) -> bool:
    with suppress(aiohttp.ClientError):
        async with session.get(f"{url}/workers", raise_for_status=True) as response:
            healthy = sum(worker["is_healthy"] for worker in (await response.json())["workers"])
        return healthy == worker_count and await answers(session, url)
    return False


async def answers(session: aiohttp.ClientSession, url: str) -> bool:
    chat = {"model": MODEL, "messages": [{"role": "user", "content": "Ready?"}], "max_tokens": 1}
    with suppress(aiohttp.ClientError):
        async with session.post(f"{url}/v1/chat/completions", json=chat) as response:
            return response.status == 200
    return False


def free_ports(count: int) -> list[int]:
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports
