"""Runs the real router against simulated engines in virtual time."""

from array import array
from collections.abc import Callable
from functools import partial
from random import Random

from herder.core.cache_events import CacheBatch
from herder.core.call import Call
from herder.core.capabilities import Capabilities, EngineInfo
from herder.core.errors import HerderError, SetupError
from herder.core.events import Usage
from herder.core.metrics import Metrics
from herder.core.request import Request, Sampling
from herder.fleet.spec import WorkerSpec
from herder.fleet.worker import Status, Worker
from herder.routing.query import Query
from herder.routing.router import Router
from herder.settings.routing import RoutingSettings
from herder.sim.engine import Generation, SimEngine
from herder.sim.load.clock import VirtualClock
from herder.sim.load.player import DRAIN, Player
from herder.sim.load.stats import Sample, Summary
from herder.sim.load.workload import Turn, Workload

MODEL = "sim"
VOCABULARY = 50_000
SLICE = 0.1


def simulate(
    workload: Workload,
    routing: RoutingSettings | None = None,
    *,
    kv_events: bool = True,
    load_interval: float = 1.0,
    drain: float = DRAIN,
    watch: Callable[[Player], None] | None = None,
) -> Summary:
    """The same arguments give the same figures. The network and the gateway take no time."""
    fleet = VirtualFleet(workload, routing or RoutingSettings(), kv_events, load_interval, drain)
    while not fleet.player.done:
        fleet.clock.run_until(fleet.clock.time() + SLICE)
        if watch is not None:
            watch(fleet.player)
    return fleet.player.stop()


class VirtualFleet:
    def __init__(
        self,
        workload: Workload,
        routing: RoutingSettings,
        kv_events: bool,
        load_interval: float,
        drain: float,
    ) -> None:
        if routing.policy == "plugin":
            raise SetupError("--policy plugin needs a gateway: launch one with --plugins, and give its URL")
        self.clock = VirtualClock()
        self.router = Router(routing, Metrics(), self.clock.time, random=Random(workload.seed))
        self.engines: dict[Worker, SimEngine] = {}
        info = EngineInfo(
            models=(MODEL,),
            capabilities=Capabilities(takes_tokens=True, cache_events=kv_events),
            runtime="sim",
            block_size=workload.engine.block_size,
        )
        for number in range(workload.workers):
            worker = Worker(WorkerSpec(url=f"grpc://worker-{number}"), info)
            worker.id = f"worker-{number}"
            worker.status = Status.READY
            publish: Callable[[CacheBatch], None] = partial(self.router.cache_changed, worker)
            self.engines[worker] = SimEngine(self.clock, workload.engine, publish if kv_events else None)
            self.router.worker_joined(worker)
        self._workers = tuple(self.engines)
        self._load_interval = load_interval
        self._report_loads()
        self.player = Player(workload, self.clock, self._send, drain)

    def _report_loads(self) -> None:
        for worker, engine in self.engines.items():
            worker.reports = (engine.load(),)
        self.clock.call_later(self._load_interval, self._report_loads)

    def _send(self, turn: Turn, sample: Sample, answered: Callable[[], None]) -> None:
        ids = array("I", turn.prompt.symbols(VOCABULARY).tobytes())
        request = Request(model=MODEL, stream=True, sampling=Sampling(max_tokens=turn.output_tokens))
        query = Query(model=MODEL, call=Call(id=str(len(self.player.samples))), request=request, ids=ids)
        try:
            lease = self.router.lease(query, self._workers)
        except HerderError as error:
            sample.error = f"HTTP {error.status}: {error.message}"
            answered()
            return

        def on_token(generation: Generation) -> None:
            sample.output_tokens = generation.produced
            if generation.produced == 1:
                sample.first_token = self.player.now()
                lease.prefilled(generation.cached_tokens)
            if generation.finished:
                sample.prompt_tokens, sample.cached_tokens = len(ids), generation.cached_tokens
                lease.usage = Usage(len(ids), generation.produced, generation.cached_tokens)
                lease.release()
                answered()

        self.engines[lease.worker].submit(ids, turn.output_tokens, on_token)
