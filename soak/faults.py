"""What is done to the workers and to the gateway."""

import asyncio
import random
from contextlib import suppress
from itertools import cycle

import psutil

from herder.sim.worker import SimWorker
from soak.crowd import Crowd
from soak.fleet import POOLS, Fleet, Pool, name_of
from soak.gateway import PROCESSES, Gateway, comes_true, shm_names_of
from soak.report import Report

KILLED = "workers killed and restarted"
PAUSED = "workers frozen for a moment"
FROZEN = "workers frozen until the gateway gave them up"
GATEWAY_KILLED = "gateway processes killed"
SECONDS_BETWEEN_GATEWAY_KILLS = 60


class Faults:
    """Each pool has one faulty worker at a time, so most requests can still succeed."""

    def __init__(self, gateway: Gateway, fleet: Fleet, crowd: Crowd, report: Report, seed: int) -> None:
        self._gateway = gateway
        self._fleet = fleet
        self._crowd = crowd
        self._report = report
        self._seed = seed
        self.spared = gateway.serving[seed % PROCESSES]
        """Never killed, so that what it leaks adds up."""

    async def inflict(self, seconds: float) -> None:
        end = asyncio.get_running_loop().time() + seconds
        async with asyncio.TaskGroup() as group:
            for pool in POOLS:
                group.create_task(self._trouble(pool, end))
            group.create_task(self._kill_gateway_processes(seconds))

    async def _trouble(self, pool: Pool, end: float) -> None:
        chance = random.Random(f"{pool.model} {self._seed}")
        faults = [(self._pause, PAUSED), (self._kill, KILLED), (self._kill, KILLED), (self._freeze, FROZEN)]
        start = POOLS.index(pool) % len(faults)  # So that a short run has each fault too.
        for fault, event in cycle(faults[start:] + faults[:start]):
            await asyncio.sleep(chance.uniform(1, 5))
            worker = chance.choice(self._fleet.of(pool))
            await fault(worker, chance)
            self._report.events[event] += 1
            await self._await_return(worker)
            if asyncio.get_running_loop().time() > end:
                return

    async def _kill(self, worker: SimWorker, chance: random.Random) -> None:
        with suppress(TimeoutError):  # In the middle of an answer, if one comes.
            await worker.until(lambda: any(call.sent and not call.outcome for call in worker.calls), 2)
        await worker.stop()
        await asyncio.sleep(chance.choice((0, 0.3, 3)))
        await worker.start()

    async def _pause(self, worker: SimWorker, chance: random.Random) -> None:
        worker.freeze()
        await asyncio.sleep(chance.uniform(0.2, 3))
        worker.thaw()

    async def _freeze(self, worker: SimWorker, chance: random.Random) -> None:
        async def given_up() -> bool:
            seen = (await self._gateway.workers())[worker.url]
            return seen["status"] != "ready" and not seen["load"]

        worker.freeze()
        if not await comes_true(given_up):
            self._report.fail(f"requests hang on {name_of(worker)}, which is frozen")
        if chance.random() < 0.5:
            await worker.stop()
            await worker.start()
        worker.thaw()

    async def _await_return(self, worker: SimWorker) -> None:
        async def ready() -> bool:
            return bool((await self._gateway.workers())[worker.url]["status"] == "ready")

        if not await comes_true(ready):
            self._report.fail(f"{name_of(worker)} is back, and the gateway does not use it")

    async def _kill_gateway_processes(self, seconds: float) -> None:
        chance = random.Random(f"gateway {self._seed}")
        kills = max(1, int(seconds // SECONDS_BETWEEN_GATEWAY_KILLS))
        for _ in range(kills):
            share = chance.uniform(0.1, 0.3)
            await asyncio.sleep(seconds / kills * share)
            async with self._gateway.watching:
                await self._kill_gateway_process()
            await asyncio.sleep(seconds / kills * (1 - share))

    async def _kill_gateway_process(self) -> None:
        victims = [process for process in self._gateway.serving if process != self.spared]
        if len(victims) != 1:
            self._report.fail(f"the gateway has {len(victims)} processes beside the one that is spared")
            return
        (victim,) = victims
        # Stopped first, so that the connections and files that are listed are those that die with it.
        victim.suspend()
        while victim.status() != psutil.STATUS_STOPPED:  # noqa: ASYNC110 (the kernel sends no event)
            await asyncio.sleep(0.001)
        ports = {connection.raddr.port for connection in victim.net_connections() if connection.raddr}
        for user in self._crowd.users:
            user.severed |= user.port in ports
        self._fleet.shm_names |= shm_names_of(victim)
        victim.kill()
        self._report.events[GATEWAY_KILLED] += 1
