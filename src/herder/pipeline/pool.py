"""Workers that can stand in for each other."""

from collections.abc import Callable, Collection, Sequence

from herder.core.capabilities import EngineInfo
from herder.core.errors import HerderError
from herder.fleet.member import Member
from herder.fleet.worker import Worker
from herder.formats.base import ModelFormat
from herder.pipeline.jobs import UNSTATED_CONTEXT, context_length

Objection = Callable[[EngineInfo], HerderError | None]
"""Why a worker of this kind could never serve a request, if it could not."""


class Pool:
    """One model's workers on one lane, with one tokenizer. It outlives changes to the fleet."""

    topology = "regular"

    def __init__(self, model: str, format: ModelFormat | None, refresh: Callable[[], None]) -> None:
        self.model = model
        self.format = format
        """None for workers that take text."""
        self._refresh = refresh
        self.fill([])

    def fill(self, members: Sequence[Member]) -> None:
        self.labels = ("grpc" if self.format else "http", self.topology, self.model)
        """Its router type, backend type and model, as SMG's metrics name them."""
        self.members = {member.worker: member for member in members}
        self.own_names = {member.worker: member.names[self.model] for member in members}
        self.available = [member.worker for member in members if member.available]
        self._trusted = [member.worker for member in members if member.available and not member.doubted]
        infos = [member.worker.info for member in members]
        self._kinds = list({(i.capabilities, i.context_length, i.vocab_size): i for i in infos}.values())

    @property
    def ready(self) -> bool:
        return bool(self.available)

    def longest_context(self, format: ModelFormat) -> int:
        return max((context_length(kind, format) for kind in self._kinds), default=UNSTATED_CONTEXT)

    def objection(self, objection: Objection) -> HerderError | None:
        """Set if none of its workers, up or down, could serve the request."""
        error = None
        for kind in self._kinds:
            if (error := objection(kind)) is None:
                break
        return error

    def has_trusted(self) -> bool:
        self._refresh()
        return bool(self._trusted)

    def candidates(
        self, objection: Objection, avoid: Collection[Worker] = (), strict: bool = True
    ) -> Sequence[Worker]:
        """Unless `strict`, those to `avoid` are given if there are no others."""
        self._refresh()
        for workers in (self._trusted, self.available):
            if avoid or len(self._kinds) > 1:
                workers = [each for each in workers if each not in avoid and not objection(each.info)]
            if workers:
                return workers
        return () if strict else self.candidates(objection)
