"""The step that turns a conversation with images, video or audio into a prompt for a token engine."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from herder.core.errors import InvalidRequest, Unsupported
from herder.core.media import MediaLink
from herder.core.metrics import Metrics
from herder.core.prompt import Prompt
from herder.core.request import MediaRef, Request
from herder.formats.base import ModelFormat
from herder.formats.draft import Draft
from herder.media.data_urls import as_data_url, is_data_url
from herder.media.errors import BadMedia
from herder.media.fetch import Fetcher
from herder.media.items import Items, Prepared
from herder.media.layout import Layout
from herder.media.model import MediaModel
from herder.media.recipe import Backgrounds, Recipe, has_overrides, recipe_for
from herder.media.sharing import SharedWork
from herder.media.sources import Sources
from herder.peers.peers import Peers
from herder.pipeline import media_checks as checks
from herder.pipeline.fan_out import fan_out
from herder.pipeline.jobs import context_length, too_long
from herder.pipeline.media_budget import MediaBudget
from herder.pipeline.offload import Offload, prompt_bytes
from herder.pipeline.pool import Objection, Pool
from herder.pipeline.run import Run
from herder.settings.gateway import GatewaySettings

T = TypeVar("T")

ITEMS_AT_ONCE = 4
"""Of one request, so that it neither holds all its files at once nor makes other requests wait long."""


class MediaStep:
    """For formats that have `media_files`. All that can be checked before a fetch is."""

    def __init__(self, settings: GatewaySettings, offload: Offload, peers: Peers, metrics: Metrics) -> None:
        self._settings = settings
        self._offload = offload
        self._backgrounds = Backgrounds(settings.mm_alpha_background)
        self._fetcher = Fetcher(settings)
        self._sources = Sources(settings, self._fetcher)
        self._items = Items(settings, self._sources, metrics)
        self.budget = MediaBudget(settings.multimodal_max_inflight_bytes, peers, metrics)
        self._models: WeakKeyDictionary[ModelFormat, MediaModel] = WeakKeyDictionary()
        self._loading: SharedWork[MediaModel] = SharedWork()

    async def close(self) -> None:
        await self._items.close()
        await self._fetcher.close()

    async def render(self, run: Run, format: ModelFormat) -> list[Prompt]:
        """The run's owner must release `run.media_bytes` to the budget, however the run ends."""
        request, pool = run.request, run.pool
        model, refs = await self._model_of(format), self._refs(request)
        if not refs:
            return await self._off_loop(request, partial(format.render, request, model.markup, run.room()))
        modalities = [ref.modality for ref in refs]
        _insist(pool, lambda info: checks.count_objection(modalities, info.capabilities.media))
        if self._by_worker(request, refs, model, pool):
            return [await self._with_links(run, refs, format, model)]
        recipes, draft = self._recipes(request, refs, model), await self._draft(request, refs, format, model)
        tokens = nbytes = 0

        async def prepare(number: int) -> Prepared:
            nonlocal tokens, nbytes
            prepared = await self._items.prepare(refs[number], model, recipes[number])
            size = prepared.layout.embeddings
            _insist(pool, lambda info: checks.budget_objection(size, info.capabilities.media))
            checks.check_bytes(nbytes := nbytes + prepared.nbytes, self._settings)
            self.budget.check(nbytes)
            tokens += len(prepared.layout.body)
            _insist(pool, lambda info: too_long(tokens, 0, context_length(info, format), "messages"))
            return prepared

        items = await _for_each(request, refs, prepare)
        await self.budget.take(nbytes)
        run.media_bytes += nbytes
        layouts = [each.layout for each in items]
        prompt, offsets = await self._off_loop(request, partial(draft.fill, layouts, run.room()))
        media = sorted(map(Prepared.at, items, offsets), key=lambda item: item.span.offset)
        return [replace(prompt, media=media)]

    async def count(self, request: Request, format: ModelFormat, exact: bool) -> int:
        """Unless `exact`, an item that only a worker can preprocess counts as its anchor."""
        model, refs = await self._model_of(format), self._refs(request)
        if not refs:
            prompts = await self._off_loop(request, partial(format.render, request, model.markup))
            return sum(len(prompt.ids) for prompt in prompts)
        draft = await self._draft(request, refs, format, model)
        if exact or _all_known(refs, model):
            recipes = self._recipes(request, refs, model)

            async def lay_out(number: int) -> Layout:
                return (await self._items.prepare(refs[number], model, recipes[number])).layout

            layouts = await _for_each(request, refs, lay_out)
        else:
            layouts = [model.unexpanded(ref.modality) for ref in refs]
        prompt, _ = await self._off_loop(request, partial(draft.fill, layouts))
        return len(prompt.ids)

    def _refs(self, request: Request) -> list[MediaRef]:
        refs = [ref for _, ref in request.media()]
        if refs:
            checks.check_counts((ref.modality for ref in refs), self._settings)
        return refs

    def _by_worker(self, request: Request, refs: list[MediaRef], model: MediaModel, pool: Pool) -> bool:
        """A link cannot carry options, so a request that has some is the gateway's to preprocess."""
        unwanted = pool.objection(lambda info: checks.tensor_objection(info.capabilities.media))
        mode, known = self._settings.mm_processing, _all_known(refs, model) and not unwanted
        if mode == "router" or (mode == "auto" and known):
            return False
        if overridden := next((ref for ref in refs if has_overrides(ref, request.media_options)), None):
            if known:
                return False
            cause = "the workers preprocess this model's media, and options cannot be passed on to them"
            raise checks.refusal(request.name_of(overridden), cause)
        return mode == "worker" or any(worker.info.capabilities.media.link_schemes for worker in pool.members)

    async def _with_links(
        self, run: Run, refs: list[MediaRef], format: ModelFormat, model: MediaModel
    ) -> Prompt:
        """A worker is given a web address only if the guard would have let any through."""
        settings, request, pool = self._settings, run.request, run.pool
        unguarded = settings.mm_allow_private_media_hosts and not settings.mm_allowed_media_domains
        as_data = not unguarded or not pool.objection(_takes_links(["data"]))
        _insist(pool, _takes_links(["data"] if as_data else [checks.scheme_of(ref.url) for ref in refs]))
        draft = await self._draft(request, refs, format, model)
        size = 0

        async def link(number: int) -> MediaLink:
            nonlocal size
            ref = refs[number]
            file = await self._sources.read(ref)
            if (size := size + len(file.data)) > settings.max_payload_size:
                raise BadMedia(f"with it, the request has over {settings.max_payload_size:,} bytes of media")
            url = ref.url
            if as_data or is_data_url(url):
                url = await asyncio.to_thread(as_data_url, file.data, ref.modality)
            return MediaLink(ref.modality, url, file.digest.hex(), 0)

        links = await _for_each(request, refs, link)
        layouts = [model.unexpanded(ref.modality) for ref in refs]
        prompt, offsets = await self._off_loop(request, partial(draft.fill, layouts, run.room()))
        placed = (replace(each, offset=offset) for each, offset in zip(links, offsets, strict=True))
        return replace(prompt, links=sorted(placed, key=lambda each: each.offset))

    def _recipes(self, request: Request, refs: list[MediaRef], model: MediaModel) -> list[Recipe]:
        background, recipes = self._backgrounds.of(request.model), []
        for ref in refs:
            with _naming(request, ref):
                if not (model.family and model.preprocesses(ref.modality)):
                    raise Unsupported(f"the gateway cannot preprocess {ref.modality} input for this model")
                recipes.append(recipe_for(ref, request.media_options, model.family, background))
        return recipes

    async def _draft(
        self, request: Request, refs: list[MediaRef], format: ModelFormat, model: MediaModel
    ) -> Draft:
        for ref in refs:
            if ref.modality not in model.markup.marks:
                raise checks.refusal(request.name_of(ref), f"this model takes no {ref.modality} input")
        return await self._off_loop(request, partial(format.draft, request, model.markup))

    async def _model_of(self, format: ModelFormat) -> MediaModel:
        if format not in self._models:
            self._models[format] = await self._loading.run(
                format.fingerprint, partial(asyncio.to_thread, MediaModel, format)
            )
        return self._models[format]

    def _off_loop(self, request: Request, work: Callable[[], T]) -> Awaitable[T]:
        return self._offload.run(prompt_bytes(request, urls=False), work)


def _all_known(refs: list[MediaRef], model: MediaModel) -> bool:
    return all(model.preprocesses(ref.modality) for ref in refs)


def _insist(pool: Pool, objection: Objection) -> None:
    if error := pool.objection(objection):
        raise error


def _takes_links(schemes: Sequence[str]) -> Objection:
    return lambda info: checks.link_objection(schemes, info.capabilities.media)


@contextmanager
def _naming(request: Request, ref: MediaRef) -> Iterator[None]:
    try:
        yield
    except BadMedia as error:
        message = f"{request.name_of(ref)} cannot be used: {error}."
        raise InvalidRequest(message, code="invalid_media", param="messages") from None
    except InvalidRequest as error:
        if error.param == "messages":
            raise
        message = f"{request.name_of(ref)} cannot be used: {error.message.removesuffix('.')}."
        raise type(error)(message, code=error.code, param=error.param or "messages") from None


async def _for_each(request: Request, refs: list[MediaRef], work: Callable[[int], Awaitable[T]]) -> list[T]:
    async def named(number: int) -> T:
        with _naming(request, refs[number]):
            return await work(number)

    return await fan_out(named, range(len(refs)), ITEMS_AT_ONCE)
