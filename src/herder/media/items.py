"""Makes items of parts: each once, off the event loop, and kept for when it comes again."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from functools import partial
from typing import NamedTuple, cast

import msgspec
from blake3 import blake3
from msgspec.structs import replace

from herder.core.media import MediaItem, Span
from herder.core.metrics import Metrics
from herder.core.request import MediaRef
from herder.media import preprocess
from herder.media.cache import CachedInput, MediaCache
from herder.media.errors import BadMedia
from herder.media.families.base import Family
from herder.media.layout import Layout
from herder.media.model import MediaModel
from herder.media.processes import DecoderProcesses, Overrun
from herder.media.recipe import Recipe
from herder.media.sharing import SharedWork
from herder.media.sources import File, Sources
from herder.settings.media import MediaSettings

MAX_THREADS = 8
MAX_PROCESSES = 4


class Prepared(NamedTuple):
    item: MediaItem
    """As if it opened the prompt."""
    layout: Layout
    nbytes: int

    def at(self, offset: int) -> MediaItem:
        ranges = tuple(Span(offset + run.offset, run.length) for run in self.item.ranges)
        return replace(self.item, span=Span(offset, self.item.span.length), ranges=ranges)


class Items:
    def __init__(self, settings: MediaSettings, sources: Sources, metrics: Metrics) -> None:
        # These alone are sent to the decoders' processes. The gateway's other settings hold keys.
        self._limits = MediaSettings(
            **{each.name: getattr(settings, each.name) for each in fields(MediaSettings)}
        )
        self._sources = sources
        self._cache: MediaCache[Prepared] = MediaCache(settings.mm_pixel_cache_mb * 2**20)
        self._making: SharedWork[Prepared] = SharedWork()
        cores = os.cpu_count() or 1
        self._threads = ThreadPoolExecutor(min(MAX_THREADS, cores), "herder-image")
        self._processes = DecoderProcesses(min(MAX_PROCESSES, cores))
        self._counted = metrics.counter(
            "herder_media_items_total", "Media items, `decoded` or found `cached`.", "modality", "source"
        )
        metrics.gauge(
            "herder_media_cache_bytes",
            "Preprocessed media that is kept.",
            read=lambda: [((), self._cache.bytes)],
        )

    async def prepare(self, ref: MediaRef, model: MediaModel, recipe: Recipe) -> Prepared:
        seed = model.identity + msgspec.json.encode(recipe)
        found: Prepared | None = None

        def cached(digest: bytes) -> bool:
            nonlocal found
            found = self._cache.item(blake3(digest + seed).hexdigest())
            return found is not None

        file = await self._sources.read_unless(ref, cached)
        if found or cached(file.digest):
            self._counted.add((ref.modality, "cached"))
            return cast(Prepared, found)
        key = blake3(file.digest + seed).hexdigest()
        return await self._making.run(key, partial(self._make, key, file, model, recipe))

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        await self._processes.close()

    async def _make(self, key: str, file: File, model: MediaModel, recipe: Recipe) -> Prepared:
        in_thread = partial(asyncio.get_running_loop().run_in_executor, self._threads)
        limits, modality = self._limits, recipe.modality
        arguments = file.data, cast(Family, model.family), recipe, limits
        keep = partial(self._keep, key, model, recipe)

        def of_ordinary_image() -> Prepared | None:
            made = preprocess.of_ordinary_image(*arguments)
            return keep(made) if made else None

        prepared = await in_thread(of_ordinary_image) if modality == "image" else None
        if prepared is None:
            work, seconds = {
                "image": (preprocess.of_image, limits.mm_image_process_timeout_secs),
                "video": (preprocess.of_video, limits.mm_video_process_timeout_secs),
                "audio": (preprocess.of_audio, limits.mm_audio_process_timeout_secs),
            }[modality]
            try:
                made = await self._processes.run(partial(work, *arguments), seconds)
            except Overrun:
                flag = f"--mm-{modality}-process-timeout-secs"
                raise BadMedia(f"decoding it took over {seconds:g} s ({flag})") from None
            prepared = await in_thread(keep, made)
        self._counted.add((modality, "decoded"))
        return prepared

    def _keep(self, key: str, model: MediaModel, recipe: Recipe, made: preprocess.Preprocessed) -> Prepared:
        features = made.features
        layout = model.layout(recipe.modality, features.expansion)
        if not layout.runs:
            raise BadMedia("it is too short for this model")
        item = MediaItem(
            modality=recipe.modality,
            hash=key,
            width=made.width,
            height=made.height,
            encoder_input=CachedInput(features.encoder_input, key, self._cache),
            encoder_key=features.encoder_key,
            flat=features.flat,
            side_tensors=features.side_tensors,
            cpu_keys=features.cpu_keys,
            placeholder_token=layout.placeholder,
            span=Span(0, len(layout.body)),
            ranges=layout.runs,
        )
        prepared = Prepared(item, layout, features.nbytes + len(layout.body) * layout.body.itemsize)
        self._cache.add_item(key, prepared, prepared.nbytes)
        return prepared
