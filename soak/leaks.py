"""What a gateway with no work may not hold."""

import asyncio
import random
from collections import Counter
from collections.abc import Sequence
from statistics import median

from herder.wire.shm import SHM_FOLDER
from soak.fleet import POOLS, Fleet
from soak.gateway import PLACES, PROCESSES, Gateway, comes_true, shm_names_of
from soak.kinds import Kind
from soak.model import Model
from soak.report import Report
from soak.user import User

GAUGES = {
    "leases": "smg_worker_requests_active",
    "admission places": "smg_admission_inflight",
    "queued requests": "herder_admission_queued",
    "background responses": "herder_background_responses",
}
MIB = 2**20
MOST_GROWTH = 4 * MIB


class Leaks:
    def __init__(self, gateway: Gateway, fleet: Fleet, report: Report) -> None:
        self._gateway = gateway
        self._fleet = fleet
        self._report = report
        self._idle: Counter[str] = Counter()

    async def note_idle_state(self) -> None:
        """The most that is seen over a round of health checks, which come and go at rest too."""
        await self._await_rest(against_idle=False)
        await asyncio.sleep(1.5)
        for _ in range(8):
            self._idle |= self._standing(await self._gateway.metrics())
            await asyncio.sleep(0.25)

    async def check(self) -> None:
        await self._await_rest(against_idle=True)
        for name, count in self._standing(await self._gateway.metrics()).items():
            self._report.notes.append(f"{name} at rest: {self._idle[name]} before, {count} after")

    async def check_shared_places(self, model: Model) -> None:
        """No gauge shows a place that was lent to a dead process, so this fills them all."""
        kind, workers = Kind(POOLS[1], "chat", "text", False), self._fleet.of(POOLS[1])

        async def occupy(seed: int) -> None:
            user = User(self._gateway.url, model, self._report)
            async with user.session:
                await user.ask(kind, random.Random(seed))

        async def full() -> bool:
            return sum(worker.running for worker in workers) == PLACES

        for worker in workers:
            worker.hold()
        asking = asyncio.gather(*map(occupy, range(PLACES)))
        if not await comes_true(full):
            self._report.fail(f"{sum(worker.running for worker in workers)} of {PLACES} places can be filled")
        for worker in workers:
            worker.release()
        await asking

    async def _await_rest(self, against_idle: bool) -> None:
        left: Counter[str] = Counter()

        async def at_rest() -> bool:
            nonlocal left
            metrics = await self._gateway.metrics()
            left = self._work(metrics) + (self._standing(metrics) - self._idle if against_idle else Counter())
            return not left

        if not await comes_true(at_rest):
            self._report.fail("left at rest: " + ", ".join(f"{count} {name}" for name, count in left.items()))

    def _work(self, metrics: Counter[str]) -> Counter[str]:
        fleet = self._fleet
        fleet.inspect_calls()
        # No call of these engines frees what prefill or an encoder has set aside.
        fleet.fabric.expire()
        names = fleet.shm_names.union(*map(shm_names_of, self._gateway.tree))
        return Counter(
            {name: metrics[gauge] for name, gauge in GAUGES.items()}
            | {"missing gauges": sum(gauge not in metrics for gauge in GAUGES.values())}
            | {"missing gateway processes": PROCESSES - metrics["herder_processes"]}
            | {"generations": sum(worker.running for worker in fleet.workers)}
            | {"handoffs": fleet.fabric.pending}
            | {"shm files": sum(path.name in names for path in SHM_FOLDER.iterdir())}
        )

    def _standing(self, metrics: Counter[str]) -> Counter[str]:
        tree = self._gateway.tree
        descriptors = sum(process.num_fds() for process in tree)
        return Counter(tasks=metrics["herder_event_loop_tasks"], descriptors=descriptors, processes=len(tree))


def check_memory(sizes: Sequence[int], report: Report) -> None:
    """Compares the last two quarters of the run."""
    quarters = [median(sizes[len(sizes) * part // 4 : len(sizes) * (part + 1) // 4]) for part in range(4)]
    report.notes.append("memory by quarter, MiB: " + ", ".join(f"{size / MIB:.1f}" for size in quarters))
    if (growth := quarters[3] - quarters[2]) > MOST_GROWTH:
        report.fail(f"memory still grew by {growth / MIB:.1f} MiB in the last quarter")
