"""The gateway under test: a real command with two serving processes, seen from outside."""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.processes import HERDER, Process, running
from herder.sim.worker import SimWorker
from herder.wire.shm import PREFIX

PROCESSES = 2
PLACES = 32
PATIENCE_SECONDS = 60
"""For anything that should take a few. It only has to tell a busy machine from a hang."""
SETTINGS = {
    "processes": PROCESSES,
    "port": 0,
    "prometheus-port": 0,
    "max-concurrent-requests": PLACES,
    "multimodal-tensor-transport": "shm",
    "shutdown-grace-period-secs": 0,
    # Short, so that faults are noticed and idle things are dropped many times in a run.
    "health-check-interval-secs": 2,
    "health-check-timeout-secs": 1.5,
    "worker-stall-secs": 1,
    "client-stall-timeout-secs": 4,
    "upstream-pool-idle-timeout-secs": 1,
    "multimodal-shm-cache-secs": 1,
    # Small, so that they are soon full, and any further growth is a leak.
    "max-tree-size": 32_768,
    "tokenizer-cache-l1-max-memory": 2**18,
    "mm-pixel-cache-mb": 1,
    "routing-history-size": 100,
}


async def comes_true(check: Callable[[], Awaitable[object]]) -> bool:
    deadline = asyncio.get_running_loop().time() + PATIENCE_SECONDS
    while not await check():
        if asyncio.get_running_loop().time() > deadline:
            return False
        await asyncio.sleep(0.25)
    return True


class Gateway:
    def __init__(self, process: Process, session: aiohttp.ClientSession, url: str, metrics_url: str) -> None:
        self.process = process
        self.url = url
        self.supervisor = psutil.Process(process.pid)
        self._session = session
        self._metrics_url = metrics_url
        self.watching = asyncio.Lock()
        """Held to kill a process, so that none of the soak's own questions is lost with it."""

    @property
    def serving(self) -> list[psutil.Process]:
        return sorted(self.supervisor.children(), key=lambda each: each.pid)

    @property
    def tree(self) -> list[psutil.Process]:
        return [self.supervisor, *self.supervisor.children(recursive=True)]

    async def register(self, worker: SimWorker) -> None:
        spec = {"url": worker.url, "worker_type": worker.spec.role}
        async with self._session.post(f"{self.url}/workers", json=spec):
            pass

    async def workers(self) -> dict[str, dict[str, Any]]:
        async with self.watching, self._session.get(f"{self.url}/workers") as reply:
            return {worker["url"]: worker for worker in (await reply.json())["workers"]}

    async def metrics(self, **labels: str) -> Counter[str]:
        """Each metric's sum over the processes, and over the series that have these labels."""
        async with self.watching, self._session.get(self._metrics_url) as reply:
            text = await reply.text()
        sums: Counter[str] = Counter()
        for family in text_string_to_metric_families(re.sub(r"(?m)^\w+_bucket.*\n", "", text)):
            for sample in family.samples:
                if labels.items() <= sample.labels.items():
                    sums[sample.name] += int(sample.value)
        return sums


def shm_names_of(process: psutil.Process) -> set[str]:
    with suppress(psutil.NoSuchProcess):
        return {name for file in process.open_files() if (name := Path(file.path).name).startswith(PREFIX)}
    return set()


@asynccontextmanager
async def launch(flags: Sequence[str]) -> AsyncIterator[Gateway]:
    settings = [f"--{name}={value}" for name, value in SETTINGS.items()]
    connector = aiohttp.TCPConnector(force_close=True)
    timeout = aiohttp.ClientTimeout(total=PATIENCE_SECONDS)
    async with (
        aiohttp.ClientSession(connector=connector, timeout=timeout, raise_for_status=True) as session,
        running([*HERDER, "launch", *settings, *flags]) as (process, _),
    ):

        async def announced() -> list[tuple[str, str]]:
            return re.findall(r"listening on (\S+), metrics on (\S+)\s", process.output())

        await process.until(announced)
        yield Gateway(process, session, *(await announced())[0])
