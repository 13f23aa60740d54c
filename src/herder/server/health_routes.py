"""The routes that probes call."""

import asyncio
import time
from collections.abc import Awaitable
from functools import partial

import msgspec

from herder.api.base import Dialect, GenerationExchange
from herder.api.chat.dialect import ChatDialect
from herder.api.completions.dialect import CompletionsDialect
from herder.api.embeddings import EmbeddingsDialect, EmbeddingsExchange
from herder.core.call import Call
from herder.core.errors import HerderError
from herder.fleet.health import within
from herder.fleet.worker import Status
from herder.pipeline.relay import Original
from herder.server.services import Services
from herder.server.visit import Access, Route, Visit

GENERATION_PROBE_SECS = 30.0
PROBES: tuple[tuple[Dialect[GenerationExchange | EmbeddingsExchange], dict[str, object]], ...] = (
    (CompletionsDialect(), {"prompt": "Hello", "max_tokens": 1}),
    (ChatDialect(), {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}),
    (EmbeddingsDialect(), {"input": "Hello"}),
)


def health_routes(services: Services) -> list[Route]:
    return [
        Route("GET", "/health", _alive, Access.PUBLIC),
        Route("GET", "/liveness", _alive, Access.PUBLIC),
        Route("GET", "/readiness", partial(_readiness, services), Access.PUBLIC),
        Route("GET", "/health_generate", GenerationProbe(services).answer, Access.PUBLIC),
    ]


async def _alive(visit: Visit) -> None:
    visit.reply.send(b"OK", content_type="text/plain")


async def _readiness(services: Services, visit: Visit) -> None:
    if reason := await services.readiness.objection():
        visit.json({"status": "not ready", "reason": reason}, 503)
        return
    members = services.fleet.members.values()
    healthy = sum(member.worker.status is Status.READY for member in members)
    report = {"status": "ready", "healthy_workers": healthy, "total_workers": len(members)}
    visit.json(report | {"shared_state": shared} if (shared := services.peers.shared_state) else report)


class _Discarded:
    def write(self, events: bytes) -> None:
        pass

    def send(self, body: bytes, status: int = 200, content_type: str = "") -> None:
        pass


class GenerationProbe:
    """Generates one token of each model. The route needs no key, so probes take turns and share results."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._turn = asyncio.Lock()
        self._finished = 0.0
        self._problem: str | None = None

    async def answer(self, visit: Visit) -> None:
        asked = time.monotonic()
        async with self._turn:
            if self._finished < asked:
                self._problem = self._services.readiness.own_objection() or await self._probe()
                self._finished = time.monotonic()
        if self._problem:
            raise HerderError(f"Cannot generate: {self._problem}", status=503, code="service_unavailable")
        await _alive(visit)

    async def _probe(self) -> str | None:
        members = self._services.fleet.members.values()
        # Providers charge for tokens.
        for model in {m.model for m in members if m.available and not m.worker.info.capabilities.hosted}:
            if error := await self._try_each_api(model):
                return error.message
        return None

    async def _try_each_api(self, model: str) -> HerderError | None:
        lanes, output = self._services.lanes, _Discarded()
        for dialect, fields in PROBES:
            body = msgspec.json.encode({"model": model, **fields})
            call = Call(id="health", endpoint="health")
            exchange, original = dialect.parse(body), Original(dialect, body, model, output)
            work: Awaitable[object]
            if isinstance(exchange, EmbeddingsExchange):
                work = lanes.embed(exchange.request, call, original)
            else:
                work = lanes.generate(exchange.request, call, exchange.sink(call, output), original)
            try:
                await within(GENERATION_PROBE_SECS, work)
                return None
            except HerderError as error:
                refusal = error
                if error.status not in (400, 404, 405, 501):
                    break
        return refusal
