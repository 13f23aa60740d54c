"""Loads the tokenizer and template of each worker that takes tokens."""

import asyncio
import logging
import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

from herder.core.cache_events import CacheBatch
from herder.core.errors import InvalidRequest, SetupError, WorkerError
from herder.engines.base import TokenEngine
from herder.fleet.health import within
from herder.fleet.registry import Fleet
from herder.fleet.worker import Worker
from herder.formats.base import ModelFormat
from herder.formats.load import load_bundle, load_format
from herder.pipeline.added_tokenizers import AddedTokenizers, ListedTokenizer, TokenizerSpec
from herder.settings.gateway import ModelSettings

log = logging.getLogger(__name__)

BUNDLE_SECS = 60.0
FIRST_RETRY_SECS = 1.0
LONGEST_RETRY_SECS = 60.0

Origin = tuple[str, str | None]
"""A model's name and where its workers say that its tokenizer lies."""


class FormatLoader:
    """By rank: a tokenizer added under the model's name, a flag's, the worker's bundle, a local copy."""

    def __init__(self, settings: ModelSettings, fleet: Fleet) -> None:
        self._settings = settings
        self._fleet = fleet
        self.flagged: ModelFormat | None = None
        self.added = AddedTokenizers(self._load_added, fleet.changed)
        self._users: dict[Origin, dict[Worker, None]] = {}
        self._loaded: dict[Origin, ModelFormat] = {}
        self._loading: dict[Origin, asyncio.Task[None]] = {}
        self._demand = asyncio.Lock()
        self._failed: dict[Origin, str] = {}
        self._by_fingerprint: WeakValueDictionary[str, ModelFormat] = WeakValueDictionary()

    async def start(self) -> None:
        if location := self._settings.tokenizer_path or self._settings.model_path:
            self.flagged = await asyncio.to_thread(load_format, location, self._settings)

    async def close(self) -> None:
        await self.added.close()
        for task in self._loading.values():
            task.cancel()
        await asyncio.gather(*self._loading.values(), return_exceptions=True)

    @property
    def busy(self) -> bool:
        """Whether some tokenizer's first load is under way."""
        return any(origin not in self._loaded and origin not in self._failed for origin in self._loading)

    @property
    def problem(self) -> str | None:
        """Why some worker's files could not be loaded at the last try."""
        return next((why for origin, why in self._failed.items() if origin not in self._loaded), None)

    def format_of(self, worker: Worker) -> ModelFormat | None:
        return self._added_for(worker) or self.flagged or self._loaded.get(_origin(worker))

    def listed(self) -> list[ListedTokenizer]:
        """One for each name. Those that nobody added have ids that all replicas agree on."""
        found = {name: (source or "", format) for (name, source), format in self._loaded.items()}
        if self.flagged and (location := self._settings.tokenizer_path or self._settings.model_path):
            found[location] = location, self.flagged
        listed = {}
        for name, (source, format) in found.items():
            id = str(uuid.uuid5(uuid.NAMESPACE_URL, name))
            listed[name] = ListedTokenizer(TokenizerSpec(id=id, name=name, source=source), format)
        return list((listed | self.added.by_name).values())

    def _added_for(self, worker: Worker) -> ModelFormat | None:
        member = self._fleet.members.get(worker.id) if self.added.by_name else None
        return self.added.format_named(member.model) if member else None

    async def _load_added(self, spec: TokenizerSpec) -> ModelFormat:
        template = spec.chat_template_path or self._settings.chat_template
        return await self._load(
            lambda settings: load_format(spec.source, replace(settings, chat_template=template))
        )

    async def on_demand(self, worker: Worker) -> ModelFormat:
        origin = _origin(worker)
        async with self._demand:
            if origin not in self._loaded:
                try:
                    if self._settings.disable_tokenizer_autoload:
                        raise SetupError("Name it with --tokenizer-path")
                    self._loaded[origin] = await self._fetch(worker)
                except SetupError as error:
                    log.warning("No tokenizer for worker %s. %s", worker.name, error)
                    message = (
                        "The gateway has no tokenizer for this model; its operator can give --tokenizer-path"
                    )
                    raise InvalidRequest(message, code="tokenizer_not_found", param="model") from None
                self._users.setdefault(origin, {})[worker] = None
            return self._loaded[origin]

    async def _fetch(self, worker: Worker) -> ModelFormat:
        causes = []
        member = self._fleet.members.get(worker.id)
        if member and isinstance(engine := member.engine, TokenEngine):
            try:
                bundle = await within(BUNDLE_SECS, engine.tokenizer_bundle())
                return await self._load(partial(load_bundle, bundle))
            except (WorkerError, SetupError) as error:
                causes.append(f"Its bundle: {error}")
        if worker.info.tokenizer:
            try:
                return await self._load(partial(load_format, worker.info.tokenizer))
            except SetupError as error:
                causes.append(str(error))
        raise SetupError("; ".join([*causes, "see --tokenizer-path and --chat-template"]))

    def worker_joined(self, worker: Worker) -> None:
        if not worker.info.capabilities.takes_tokens or self.flagged:
            return
        if self._settings.disable_tokenizer_autoload:
            log.warning("Worker %s needs a tokenizer: name it with --tokenizer-path", worker.name)
            return
        origin = _origin(worker)
        self._users.setdefault(origin, {})[worker] = None
        if origin not in self._loading:
            self._loading[origin] = asyncio.create_task(self._keep_trying(origin))

    def worker_left(self, worker: Worker) -> None:
        origin = _origin(worker)
        if worker in self._users.get(origin, ()):
            del self._users[origin][worker]
            if not self._users[origin]:
                del self._users[origin]
                self._loaded.pop(origin, None)
                self._failed.pop(origin, None)
                if loading := self._loading.pop(origin, None):
                    loading.cancel()

    def cache_lost(self, worker: Worker) -> None:
        pass

    def cache_changed(self, worker: Worker, batch: CacheBatch) -> None:
        pass

    async def _keep_trying(self, origin: Origin) -> None:
        pause = FIRST_RETRY_SECS
        while origin not in self._loaded:
            worker = min(self._users[origin], key=lambda each: not self._is_available(each))
            try:
                self._loaded[origin] = await self._fetch(worker)
                self._fleet.changed()
            except Exception as error:
                unexpected = not isinstance(error, SetupError)
                problem = f"No usable tokenizer and template for worker {worker.name}. {error}"
                if not self._added_for(worker) and problem != self._failed.get(origin):
                    log.error("%s", problem, exc_info=unexpected)
                self._failed[origin] = problem
                self._fleet.changed()
                await asyncio.sleep(pause)
                pause = min(pause * 2, LONGEST_RETRY_SECS)

    def _is_available(self, worker: Worker) -> bool:
        member = self._fleet.members.get(worker.id)
        return member is not None and member.available

    async def _load(self, load: Callable[[ModelSettings], ModelFormat]) -> ModelFormat:
        loaded = await asyncio.to_thread(load, self._settings)
        return self._by_fingerprint.setdefault(loaded.fingerprint, loaded)


def _origin(worker: Worker) -> Origin:
    return next(iter(worker.info.models), ""), worker.info.tokenizer
