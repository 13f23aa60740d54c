import asyncio
import os
import sys
import time
from functools import partial

import psutil
import pytest

from herder.media.errors import BadMedia
from herder.media.processes import DecoderProcesses, Overrun
from tests.server.rig import eventually

pytestmark = pytest.mark.slow

STUCK = partial(time.sleep, 120)
PARENT = """
import asyncio, functools, os, time
from herder.media.processes import DecoderProcesses

async def main():
    processes = DecoderProcesses(1)
    pid = await processes.run(os.getpid, 60)
    asyncio.get_running_loop().call_later(0.2, functools.partial(print, pid, flush=True))
    await processes.run(functools.partial(time.sleep, 120), 120)

asyncio.run(main())
"""


@pytest.fixture
async def processes():
    yield (processes := DecoderProcesses(1))
    await processes.close()


async def test_one_process_serves_in_turn_and_ends_on_closing(processes, monkeypatch):
    monkeypatch.setenv("HERDER_API_KEY", "secret")
    (pid,) = set(await asyncio.gather(*(processes.run(os.getpid, 60) for _ in range(3))))
    with pytest.raises(ValueError, match="nonsense"):
        await processes.run(partial(int, "nonsense"), 60)
    assert await processes.run(os.getpid, 60) == pid != os.getpid()
    assert await processes.run(partial(os.getenv, "HERDER_API_KEY"), 60) is None
    await processes.close()
    assert not psutil.pid_exists(pid)


@pytest.mark.parametrize(
    ("work", "seconds", "patience", "error"),
    [(STUCK, 0.05, 60, Overrun), (STUCK, 60, 0.05, TimeoutError), (partial(os._exit, 1), 60, 60, BadMedia)],
    ids=["overrun", "cancelled", "crashed"],
)
async def test_a_process_that_fails_is_ended_and_replaced(processes, work, seconds, patience, error):
    pid = await processes.run(os.getpid, 60)
    with pytest.raises(error):
        await asyncio.wait_for(processes.run(work, seconds), patience)
    await eventually(lambda: not psutil.pid_exists(pid))
    assert await processes.run(os.getpid, 60) != pid


async def test_an_idle_process_retires(processes, monkeypatch):
    monkeypatch.setattr("herder.media.processes.IDLE_SECS", 0.01)
    pid = await processes.run(os.getpid, 60)
    await eventually(lambda: not psutil.pid_exists(pid))


async def test_a_busy_process_ends_with_a_parent_that_is_killed():
    parent = await asyncio.create_subprocess_exec(
        sys.executable, "-c", PARENT, stdout=asyncio.subprocess.PIPE
    )
    try:
        child = psutil.Process(int(await parent.stdout.readline()))
    finally:
        parent.kill()
        await parent.wait()

    def ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await eventually(ended)
