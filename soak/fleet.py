"""The simulated workers, one model for each topology, and what they saw."""

import random
import re
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from typing import Literal

from herder.core.errors import SetupError
from herder.sim.engine import EngineModel
from herder.sim.fabric import Fabric
from herder.sim.sockets import reserve_port
from herder.sim.worker import SimWorker
from herder.wire.batches import NO_PIXELS
from herder.wire.shm import PREFIX
from soak.model import Model, pixels_are_right
from soak.report import Report

STEP_SECONDS = 0.02
WORKERS_A_ROLE = 2
PORTS = range(12_000, 19_000)
"""Below the kernel's own and those of ZMQ handshakes, so that none is taken while its worker is down."""
SHM_NAME = re.compile(PREFIX.encode() + rb"[0-9a-f]{32}")


@dataclass(frozen=True)
class Pool:
    model: str
    protocol: Literal["grpc", "http"]
    runtime: str
    roles: tuple[str, ...]
    generates: bool = True
    embeds: bool = False


POOLS = (
    Pool("http", "http", "vllm", ("regular",), embeds=True),
    Pool("grpc", "grpc", "vllm", ("regular",)),
    Pool("pd", "grpc", "vllm", ("prefill", "decode")),
    Pool("epd", "grpc", "tokenspeed", ("encode", "prefill", "decode")),
    Pool("embedding", "grpc", "vllm", ("regular",), generates=False, embeds=True),
)


class Fleet:
    def __init__(self, model: Model, report: Report) -> None:
        self._model = model
        self._report = report
        self.fabric = Fabric()
        self.workers: list[SimWorker] = []
        self.shm_names: set[str] = set()

    async def start(self, stack: AsyncExitStack) -> None:
        reservations = stack.enter_context(ExitStack())
        for pool in POOLS:
            for role in pool.roles * WORKERS_A_ROLE:
                worker = SimWorker(
                    pool.protocol,
                    model=pool.model,
                    runtime=pool.runtime,
                    role=role,
                    embedding_model=not pool.generates,
                    port=_free_port(reservations),
                    fabric=self.fabric,
                    tokenizer=self._model.folder,
                    vision=pool.protocol == "grpc",
                    kv_events=pool.protocol == "grpc",
                    engine=EngineModel(step=STEP_SECONDS, cache_blocks=512),
                )
                worker.respond(self._model.respond)
                self.workers.append(await stack.enter_async_context(worker))

    def of(self, pool: Pool) -> list[SimWorker]:
        return [worker for worker in self.workers if worker.model == pool.model]

    def inspect_calls(self) -> None:
        """Checks and forgets the calls that have ended."""
        for worker in self.workers:
            ended = [call for call in worker.calls if call.outcome]
            worker.calls[:] = [call for call in worker.calls if not call.outcome]
            for call in ended if worker.protocol == "grpc" else ():
                self.shm_names.update(map(bytes.decode, SHM_NAME.findall(call.request.SerializeToString())))
                for item in (item for item in call.media if item.encoder_input is not NO_PIXELS):
                    self._report.events["pictures checked at a worker"] += 1
                    if not pixels_are_right(item):
                        self._report.fail(f"{name_of(worker)} got the wrong pixels")


def name_of(worker: SimWorker) -> str:
    return f"the {worker.model} {worker.spec.role} worker {worker.url}"


def _free_port(reservations: ExitStack) -> int:
    for port in random.SystemRandom().sample(PORTS, 100):
        if reserve_port(port, reservations):
            return port
    raise SetupError("no port is free for a worker")
