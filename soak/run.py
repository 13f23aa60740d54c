"""One run: warm up, come to rest, work under faults, come to rest again."""

import asyncio
import signal
import tempfile
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path

import psutil

from herder.core.errors import SetupError
from soak.crowd import LEFT, STALLED, Crowd
from soak.faults import FROZEN, GATEWAY_KILLED, KILLED, PAUSED, Faults
from soak.fleet import Fleet
from soak.gateway import Gateway, comes_true, launch
from soak.kinds import KINDS
from soak.leaks import Leaks, check_memory
from soak.model import Model
from soak.report import Report

WARM_UP_ROUNDS = 2
LEAST_ROUNDS = 6
"""Of all kinds. A busy machine makes the run longer, and no thinner."""
MIGRATED = "answers continued on another worker"
THROUGH_SHM = "tensors sent through shared memory"


async def soak(seed: int, seconds: float, flags: Sequence[str] = ()) -> Report:
    report = Report()
    if task := asyncio.current_task():  # The gateway has a process group of its own, and must be stopped.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    async with AsyncExitStack() as stack:
        model = Model(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="herder-soak-"))))
        fleet = Fleet(model, report)
        await fleet.start(stack)
        gateway = await stack.enter_async_context(launch(flags))
        await _register(gateway, fleet)
        crowd = Crowd(gateway.url, model, report, seed)
        stack.callback(crowd.close)
        faults, leaks = Faults(gateway, fleet, crowd, report, seed), Leaks(gateway, fleet, report)

        async with crowd.active():
            await _await_rounds(report, WARM_UP_ROUNDS)
        await leaks.note_idle_state()

        sizes: list[int] = []
        async with crowd.active(), asyncio.TaskGroup() as group:
            watching = group.create_task(_watch(fleet, [gateway.supervisor, faults.spared], sizes))
            await faults.inflict(seconds)
            await _await_rounds(report, LEAST_ROUNDS)
            watching.cancel()

        await leaks.check()
        await leaks.check_shared_places(model)
        check_memory(sizes, report)
        await _check_record(gateway, fleet, report)
    return report


async def _register(gateway: Gateway, fleet: Fleet) -> None:
    async def ready() -> bool:
        return [each["status"] for each in (await gateway.workers()).values()] == ["ready"] * len(
            fleet.workers
        )

    for worker in fleet.workers:
        await gateway.register(worker)
    if not await comes_true(ready):
        raise SetupError(f"The workers did not get ready:\n{gateway.process.output()[-2000:]}")


async def _await_rounds(report: Report, rounds: int) -> None:
    async def done() -> bool:
        return report.ended.total() >= rounds * len(KINDS)

    await comes_true(done)


async def _watch(fleet: Fleet, lasting: Sequence[psutil.Process], sizes: list[int]) -> None:
    while True:
        fleet.inspect_calls()
        sizes.append(sum(process.memory_info().rss for process in lasting))
        await asyncio.sleep(0.2)


async def _check_record(gateway: Gateway, fleet: Fleet, report: Report) -> None:
    report.events[MIGRATED] = (await gateway.metrics())["herder_migrations_total"]
    report.events[THROUGH_SHM] = (await gateway.metrics(path="shm"))["smg_mm_tensors_total"]
    report.require_events((KILLED, PAUSED, FROZEN, GATEWAY_KILLED, LEFT, STALLED, MIGRATED, THROUGH_SHM))
    report.require_successes(KINDS)
    if fleet.fabric.mismatched:
        report.fail(f"{fleet.fabric.mismatched} legs were pointed at the wrong worker, room or prompt")
    log = gateway.process.output()
    if (start := log.find("Traceback")) >= 0:
        first = log[max(0, start - 300) : start + 3000]
        report.fail(f"the gateway logged {log.count('Traceback')} tracebacks, first:\n{first}")
