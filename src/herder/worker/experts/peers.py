"""A rank's link to the others, with which it steps in lockstep.

A rank that has tokens rings the others' bells, which are pipes, and all then meet in a collective. So ranks
with nothing to do sleep in their event loops, and never wait in a collective.
"""

import asyncio
import os
import struct
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore

from herder.core.errors import SetupError
from herder.settings.worker import EngineSettings
from herder.worker.model.weights import choose_device
from herder.worker.stepper import Stepper

RING = struct.Struct("q")
"""The number of the step that the ringer begins."""
COLLECTIVE_TIMEOUT = timedelta(minutes=5)
PIPE_BYTES = 2**16


class Peers:
    def __init__(self, rank: int, bell: int, other_bells: tuple[int, ...]) -> None:
        self.rank = rank
        self.size = len(other_bells) + 1
        self.steps: Counter[str] = Counter(even_steps=0, uneven_steps=0, empty_steps=0)
        """By how this rank's batch compared with the others'."""
        self._bell = bell
        self._other_bells = other_bells
        self._device = torch.device("cpu")
        self._met = 0
        self._called = 0

    def connect(self, rendezvous: Path, settings: EngineSettings) -> EngineSettings:
        """Returns the settings with this rank's own device and share of the threads."""
        first = choose_device(settings.device)
        if on_gpu := first.type == "cuda":
            if first.index + self.size > (count := torch.cuda.device_count()):
                raise SetupError(
                    f"--expert-parallel-size {self.size} needs as many GPUs from {first} on, "
                    f"and PyTorch sees {count}"
                )
            self._device = torch.device("cuda", first.index + self.rank)
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback
        # On ROCm, PyTorch's "nccl" is RCCL.
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=FileStore(str(rendezvous), self.size),
            rank=self.rank,
            world_size=self.size,
            timeout=COLLECTIVE_TIMEOUT,
            device_id=self._device if on_gpu else None,
        )
        threads = max(1, torch.get_num_threads() // (1 if "OMP_NUM_THREADS" in os.environ else self.size))
        return replace(settings, device=str(self._device), threads=settings.threads or threads)

    def enlist(self, engine: Stepper, empty_step: Callable[[], None]) -> None:
        """Has the engine take part in the others' steps when it has no tokens of its own."""
        loop = asyncio.get_running_loop()

        def hear() -> None:
            if not (rings := os.read(self._bell, PIPE_BYTES)):
                loop.remove_reader(self._bell)
            self._called = max([self._called, *(step for (step,) in RING.iter_unpack(rings))])
            engine.wake()

        loop.add_reader(self._bell, hear)
        engine.idle_work = lambda: empty_step if self._called > self._met else None

    def meet(self, tokens: int) -> list[int]:
        """Begins a step on all ranks, and returns the tokens that each has in it."""
        self._met += 1
        for bell in self._other_bells if tokens else ():
            # The collective reports a dead rank.
            with suppress(BrokenPipeError):
                os.write(bell, RING.pack(self._met))
        gathered = torch.zeros(self.size, dtype=torch.int64, device=self._device)
        dist.all_gather(list(gathered.split(1)), gathered.new_tensor([tokens]))
        counts = gathered.tolist()
        self.steps[
            "empty_steps" if not tokens else "even_steps" if set(counts) == {tokens} else "uneven_steps"
        ] += 1
        return counts
