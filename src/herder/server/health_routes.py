"""The routes that probes call."""

import asyncio
import time
from functools import partial

import msgspec

from herder.api.completions.dialect import CompletionsDialect
from herder.core.call import Call
from herder.core.errors import HerderError
from herder.fleet.health import within
from herder.fleet.worker import Status
from herder.pipeline.relay import Original
from herder.server.services import Services
from herder.server.visit import Access, Route, Visit

GENERATION_PROBE_SECS = 30.0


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
    if reason := services.unready_reason():
        visit.json({"status": "not ready", "reason": reason}, 503)
        return
    members = services.fleet.members.values()
    healthy = sum(member.worker.status is Status.READY for member in members)
    visit.json({"status": "ready", "healthy_workers": healthy, "total_workers": len(members)})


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
                self._problem = self._services.unready_reason() or await self._probe()
                self._finished = time.monotonic()
        if self._problem:
            raise HerderError(f"Cannot generate: {self._problem}", status=503, code="service_unavailable")
        await _alive(visit)

    async def _probe(self) -> str | None:
        members = self._services.fleet.members.values()
        dialect = CompletionsDialect()
        for model in {m.model for m in members if m.available and m.worker.info.capabilities.generates}:
            body = msgspec.json.encode({"model": model, "prompt": "Hello", "max_tokens": 1})
            exchange, call, output = dialect.parse(body), Call(id="health", endpoint="health"), _Discarded()
            generation = self._services.lanes.generate(
                exchange.request, call, exchange.sink(call, output), Original(dialect, body, model, output)
            )
            try:
                await within(GENERATION_PROBE_SECS, generation)
            except HerderError as error:
                # An HTTP worker that only embeds refuses the probe, which shows that it works.
                if error.status >= 500:
                    return error.message
        return None
