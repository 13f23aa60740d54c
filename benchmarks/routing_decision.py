"""The CPU time of one routing decision: hashing, lookup, scoring and all the bookkeeping of its lease."""

import random
import time
from itertools import count

from benchmarks.case import Figure, Invalid, Options
from herder.core.cache_events import CacheBatch
from herder.core.call import Call
from herder.core.capabilities import Capabilities, EngineInfo
from herder.core.events import Usage
from herder.core.metrics import Metrics
from herder.core.prompt import TokenIds, pack_ids
from herder.core.request import Message, Request, Text
from herder.fleet.spec import WorkerSpec
from herder.fleet.worker import Worker
from herder.routing.query import Query
from herder.routing.router import Router
from herder.settings.routing import RoutingSettings
from herder.sim.cache import BlockCache

MODEL = "sim"
BLOCK = 16
CONVERSATIONS_PER_WORKER = 4
MESSAGE_TOKENS = 500
DECISIONS = 1000
NEW_SHARE = 0.2


class Bench:
    """Every worker holds one system prompt, an eighth of the length, and several whole conversations."""

    def __init__(self, workers: int, tokens: int, events: bool, seed: int) -> None:
        self._now = 0.0
        self._tokens = tokens
        self._events = events
        self._random = random.Random(seed)
        self._router = Router(RoutingSettings(), Metrics(), lambda: self._now)
        info = EngineInfo(models=(MODEL,), capabilities=Capabilities(cache_events=events), runtime="sim")
        self._workers = [Worker(WorkerSpec(url=f"grpc://worker-{number}"), info) for number in range(workers)]
        self._caches = {worker: (BlockCache(2**20, BLOCK), count()) for worker in self._workers}
        self._system = self._fresh(tokens // 8)
        self._talks = []
        self.decision_seconds = self.event_seconds = 0.0
        for worker in self._workers:
            self._router.worker_joined(worker)
        for worker in self._workers * CONVERSATIONS_PER_WORKER:
            self._talks.append(talk := self._system + self._fresh(tokens - len(self._system)))
            self._serve(talk, [worker])

    def run(self) -> None:
        """Most prompts are a known conversation with a new end; the rest share only the system prompt."""
        self.decision_seconds = self.event_seconds = 0.0
        for _ in range(DECISIONS):
            talk = self._random.choice(self._talks)[: self._tokens * 15 // 16]
            start = self._system if self._random.random() < NEW_SHARE else talk
            cached = self._serve(start + self._fresh(self._tokens - len(start)), self._workers)
            if cached < len(start) - BLOCK:
                raise Invalid(f"a prompt went to a worker with {cached} of its {len(start)} cached tokens")

    def _fresh(self, length: int) -> TokenIds:
        ids = pack_ids()
        ids.frombytes(self._random.randbytes(length * ids.itemsize))
        return ids

    def _serve(self, ids: TokenIds, candidates: list[Worker]) -> int:
        parts = [ids[at : at + MESSAGE_TOKENS] for at in range(0, len(ids), MESSAGE_TOKENS)]
        messages = [Message("user", [Text(part.tobytes()[::2].hex())]) for part in parts]
        request = Request(model=MODEL, messages=messages, stream=True)
        query = Query(
            model=MODEL, call=Call(id="request"), request=request, ids=ids if self._events else None
        )
        self._now += 0.01

        started = time.thread_time()
        lease = self._router.lease(query, candidates)
        lease.prefilled(None)
        lease.usage = Usage(len(ids), 1)
        lease.release()
        self.decision_seconds += time.thread_time() - started

        cache, sequence = self._caches[lease.worker]
        blocks = cache.blocks_of(ids)
        cached = len(held := cache.match(blocks)) * BLOCK
        batch = CacheBatch(next(sequence), cache.extend(held, blocks, ids))
        if self._events:
            started = time.thread_time()
            self._router.cache_changed(lease.worker, batch)
            self.event_seconds += time.thread_time() - started
        return cached


async def decision(options: Options) -> list[Figure]:
    """CPU time of a cache_aware decision, with its hashing and bookkeeping."""
    rows: list[Figure] = []
    for tokens, workers, limit in ((32_768, 100, 1000), (1024, 8, None), (1024, 1, None)):
        name = f"{tokens:,} tokens, {workers} worker{'s' * (workers > 1)}"
        exact = Figure(f"{name}: ids, exact index", "µs", max_value=limit)
        relayed = Figure(f"{name}: text, approximate index", "µs", max_value=limit)
        events = Figure(f"{name}: applying its KV events", "µs")
        for seed in range(options.rounds):
            for figure in (relayed, exact):
                bench = Bench(workers, tokens, figure is exact, seed)
                bench.run()
                figure.add("herder", bench.decision_seconds / DECISIONS * 1e6)
            events.add("herder", bench.event_seconds / DECISIONS * 1e6)
        rows += exact, relayed, events
    return rows


CASES = {"routing-decision": decision}
