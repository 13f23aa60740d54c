"""A router over workers that exist only as records, on a clock that the test moves."""

from itertools import count
from random import Random

from herder.core.cache_events import BlocksStored, CacheBatch
from herder.core.call import Call
from herder.core.capabilities import Capabilities, EngineInfo, Load
from herder.core.events import Usage
from herder.core.metrics import Metrics
from herder.core.prompt import pack_ids
from herder.core.request import Message, Request, Text
from herder.fleet.spec import WorkerSpec
from herder.fleet.worker import Worker
from herder.routing.query import Query
from herder.routing.router import Router
from herder.settings.routing import RoutingSettings

BLOCK = 16


def tokens(seed, length):
    return Random(seed).choices(range(50_000), k=length)


def words(seed, length):
    return " ".join(map(str, tokens(seed, length)))


def message(role, text):
    return Message(role, [Text(text)])


def stored(ids, start=0, size=BLOCK):
    """The event for the blocks of `ids` from block `start` on."""
    blocks = [hash(tuple(ids[:end])) for end in range(size, len(ids) + 1, size)]
    parent = blocks[start - 1] if start else None
    return BlocksStored(parent, blocks[start:], pack_ids(ids[start * size : len(blocks) * size]), size)


class Rig:
    def __init__(self, workers=4, *, events=False, models=("base",), **settings):
        self.now = 0.0
        self.metrics = Metrics()
        self.router = Router(RoutingSettings(**settings), self.metrics, lambda: self.now, random=Random(0))
        self.info = EngineInfo(models=models, capabilities=Capabilities(cache_events=events), runtime="test")
        self.workers = []
        self._numbers = count()
        for _ in range(workers):
            self.join()

    def join(self):
        worker = Worker(WorkerSpec(url=f"grpc://worker-{len(self.workers)}"), self.info)
        self.workers = [*self.workers, worker]
        self.router.worker_joined(worker)
        return worker

    def query(self, ids=None, *, model="base", headers=None, tenant="", stream=True, **request):
        call = Call(id=f"request-{next(self._numbers)}", headers=headers or {}, tenant=tenant)
        packed = None if ids is None else pack_ids(ids)
        return Query(
            model=model, call=call, request=Request(model=model, stream=stream, **request), ids=packed
        )

    def lease(self, ids=None, *, among=None, **query):
        return self.router.lease(self.query(ids, **query), among or self.workers)

    def serve(self, ids=None, *, cached=None, usage=None, **query):
        """Runs a request to its end, and returns its worker."""
        with self.lease(ids, **query) as lease:
            self.now += 0.1
            lease.prefilled(cached)
            self.now += 0.9
            lease.usage = usage or Usage()
        return lease.worker

    def publish(self, worker, sequence, *events, **batch):
        self.router.cache_changed(worker, CacheBatch(sequence, events, **batch))

    def report(self, worker, **load):
        worker.reports = (Load(**load),)

    def credited(self, ids, **query):
        """The tokens of the prompt that each worker is thought to have. The request then fails at once."""
        self.lease([*ids, 0], **query).release()
        return [candidate.cached_tokens for candidate in self.last.candidates]

    @property
    def last(self):
        return self.router.recent(1)[0]

    def counted(self, name):
        return next(metric.values for metric in self.metrics.read() if metric.name == name)
