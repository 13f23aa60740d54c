"""Runs a request on a pool of its model, by the lane that the pool's workers need."""

import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from herder.core.call import Call
from herder.core.errors import Fault, HerderError, Unavailable, Unsupported, WorkerError
from herder.core.events import Events, Usage
from herder.core.metrics import Metrics
from herder.core.prompt import Prompt
from herder.core.request import Request
from herder.formats.base import ModelFormat
from herder.peers.peers import Peers
from herder.pipeline.attempts import Attempts
from herder.pipeline.catalog import Catalog
from herder.pipeline.choice import Choice
from herder.pipeline.embedding import Embedding
from herder.pipeline.fan_out import fan_out
from herder.pipeline.jobs import refuse_relay_only
from herder.pipeline.media import MediaStep
from herder.pipeline.metrics import RequestMetrics
from herder.pipeline.offload import INLINE_BYTES, Offload, prompt_bytes
from herder.pipeline.planner import Planner
from herder.pipeline.recording import Recording
from herder.pipeline.relay import Original, Relay, unserved
from herder.pipeline.run import Run
from herder.pipeline.search import Search
from herder.pipeline.translate import RelayOrTranslation, Translation
from herder.pipeline.work import Work
from herder.routing.query import Query, is_brief
from herder.routing.router import Router
from herder.settings.gateway import GatewaySettings

HASHING_ADVANTAGE = 16
"""How much faster text is hashed than tokenized."""


class Lanes:
    def __init__(
        self,
        settings: GatewaySettings,
        catalog: Catalog,
        router: Router,
        offload: Offload,
        peers: Peers,
        metrics: Metrics,
    ) -> None:
        self._catalog = catalog
        self._router = router
        self._offload = offload
        self.media = MediaStep(settings, offload, peers, metrics)
        self._planner = Planner(settings, router)
        self._attempts = Attempts(settings, self._planner, metrics)
        self._metrics = RequestMetrics(metrics)
        self._migrate = not settings.disable_migration

    async def generate(
        self, request: Request, call: Call, events: Events, original: Original | None = None
    ) -> Usage:
        """The answer goes to `events`, unless a worker's own reply is relayed to `original.output`."""
        on_tokens, on_text = partial(self._generate, events), partial(_text_work, original, events)
        return await self._on_any_pool(request, call, original, on_tokens, on_text)

    async def embed(
        self, request: Request, call: Call, original: Original
    ) -> tuple[list[Sequence[float]], Usage]:
        """No vectors come back if a worker's own reply was relayed."""
        vectors: list[Sequence[float]] = []

        async def on_tokens(run: Run, format: ModelFormat) -> None:
            inputs = [Embedding(run, format, *prepared) for prepared in await self._prepare(run, format)]
            await self._run_all(run, inputs)
            vectors.extend(each.vector for each in inputs)

        on_text = partial(Relay, original=original)
        return vectors, await self._on_any_pool(request, call, original, on_tokens, on_text, generates=False)

    async def relay(self, request: Request, call: Call, path: str, work: Callable[[Run], Work]) -> None:
        """For a route that the gateway cannot answer from tokens."""

        async def on_tokens(run: Run, format: ModelFormat) -> None:
            raise Unsupported(f"{unserved(run, path).message}, which needs an HTTP worker")

        await self._on_any_pool(request, call, None, on_tokens, work, generates=False)

    async def _on_any_pool(
        self,
        request: Request,
        call: Call,
        original: Original | None,
        on_tokens: Callable[[Run, ModelFormat], Awaitable[None]],
        on_text: Callable[[Run], Work],
        generates: bool = True,
    ) -> Usage:
        started = time.monotonic()
        catalog = self._catalog
        pools = catalog.only_pool(request.model) or await catalog.pools(catalog.resolve(request.model))
        size = len(original.body) if original else prompt_bytes(request)
        errors: list[HerderError] = []
        for pool in pools:
            run = Run(request, call, pool, pool is pools[-1], generates, size)
            try:
                await (on_tokens(run, pool.format) if pool.format else self._on_text(run, on_text(run)))
            except BaseException as error:
                if run.answering or not isinstance(error, HerderError) or not _another_pool_might(error):
                    self._metrics.record(run, started, error)
                    raise
                errors.append(error)
            else:
                self._metrics.record(run, started, None)
                return run.usage
            finally:
                if run.media_bytes:
                    self.media.budget.release(run.media_bytes)
        # That a pool is down says more than that another could never have served the request.
        worst = max(errors, key=lambda each: each.status)
        self._metrics.record(run, started, worst)
        raise worst

    async def _generate(self, events: Events, run: Run, format: ModelFormat) -> None:
        request = run.request
        # Held back, so that another pool can still start the answer again.
        held = None if request.stream or run.last_resort else Recording()
        into = held or events
        choices: list[Choice | Search] = []
        try:
            for prompt, query in await self._prepare(run, format):
                if request.sampling.beams:
                    choices.append(Search(run, format, prompt, query, into))
                    continue
                for index in range(query.prompt_index * request.n, (query.prompt_index + 1) * request.n):
                    choices.append(Choice(run, format, prompt, query, index, into, self._migrate))
            await self._run_all(run, choices)
        finally:
            for choice in choices:
                run.usage.add(choice.usage)
            if held:
                run.answering = False
        if held:
            held.play(events)

    def _on_text(self, run: Run, work: Work) -> Awaitable[object]:
        long = run.size // HASHING_ADVANTAGE > INLINE_BYTES
        return self._on_long_text(run, work) if long else self._run_all(run, [work])

    async def _on_long_text(self, run: Run, work: Work) -> None:
        def prepare() -> None:
            self._router.study(work.query)
            # A translation words its body when first asked for an objection.
            run.pool.objection(work.objection)

        await self._offload.run(run.size, prepare)
        await self._run_all(run, [work])

    async def _prepare(self, run: Run, format: ModelFormat) -> list[tuple[Prompt, Query]]:
        request = run.request
        if request.relay_only:
            refuse_relay_only(request)
        rendered, size = None, run.size
        if format.media_files:
            with run.call.span.child("media"):
                rendered = await self.media.render(run, format)
            size //= HASHING_ADVANTAGE if rendered else 1
        with run.call.span.child("prompt"):
            if size > INLINE_BYTES:
                prepared = await self._offload.run(size, partial(self._render, run, format, rendered))
            else:
                prepared = self._render(run, format, rendered)
        for prompt, _ in prepared:
            if prompt.repaired_calls:
                self._metrics.repairs.add((run.pool.model,), prompt.repaired_calls)
        return prepared

    def _render(
        self, run: Run, format: ModelFormat, rendered: list[Prompt] | None
    ) -> list[tuple[Prompt, Query]]:
        prepared = []
        for index, prompt in enumerate(rendered or format.render(run.request, None, run.room())):
            query = Query(
                run.pool.model, run.call, run.request, prompt.ids, index, prompt.media, prompt.links
            )
            query.brief = is_brief(run.request, prompt.ids)
            self._router.study(query)
            prepared.append((prompt.lightened(), query))
        return prepared

    def _run_all(self, run: Run, works: Sequence[Work]) -> Awaitable[object]:
        """Nothing is dispatched unless all can be, and the first failure cancels the rest."""
        for work in works:
            if objection := self._planner.objection(run, work):
                raise objection
        if len(works) == 1:
            return self._attempts.run(run, works[0])
        return fan_out(partial(self._attempts.run, run), works)


def _text_work(original: Original | None, events: Events, run: Run) -> Work:
    return RelayOrTranslation(run, original, events) if original else Translation(run, events)


def _another_pool_might(error: HerderError) -> bool:
    if isinstance(error, WorkerError):
        return error.fault is not Fault.CLIENT
    return isinstance(error, Unavailable | Unsupported) or error.code == "context_length_exceeded"
