"""Running a long-lived server: the event loop, signals, and the process's limits."""

import asyncio
import contextlib
import gc
import logging
import math
import os
import resource
import signal
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import uvloop

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
ECHO_SECS = 0.25
"""One signal can come twice: from a wrapper that passes it on, or from a child that is just being forked."""
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_MOST_OPEN_FILES = 2**20
_OPEN_FILES_ON_MACOS = 10240
_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000


def run_until_signal(serve: Callable[[asyncio.Event], Awaitable[None]]) -> int:
    """Runs `serve(stopping)` on uvloop, and gives the exit status.

    The first SIGINT or SIGTERM sets `stopping`, and a second cancels `serve`.
    """
    raise_open_files_limit()
    return uvloop.run(_heed_signals(serve))


async def _heed_signals(serve: Callable[[asyncio.Event], Awaitable[None]]) -> int:
    stopping = asyncio.Event()
    task = asyncio.ensure_future(serve(stopping))
    status, first_at = 0, 0.0

    def stop(number: signal.Signals) -> None:
        nonlocal status, first_at
        if not stopping.is_set():
            log.info("%s: finishing open requests; a second signal stops at once", number.name)
            first_at = time.monotonic()
            stopping.set()
        elif time.monotonic() - first_at > ECHO_SECS:
            status = 128 + number
            task.cancel()

    for number in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    with contextlib.suppress(asyncio.CancelledError):
        await task
    return status


def raise_open_files_limit() -> None:
    """Each stream takes two sockets, and the usual soft limit is 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    ceiling = _MOST_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_OPEN_FILES)
    for wanted in (ceiling, _OPEN_FILES_ON_MACOS):
        if soft == resource.RLIM_INFINITY or soft >= wanted:
            return
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return


def usable_cores() -> int:
    """A container sees all of the machine's cores, whatever its quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def settle_garbage_collector() -> None:
    """What start-up made lives for good, so no collection need walk it again while streams wait."""
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS, 10, 10)
