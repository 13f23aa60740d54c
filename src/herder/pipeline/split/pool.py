"""Workers that serve a model together, each in its role."""

from collections.abc import Callable, Collection, Sequence

from herder.core.errors import HerderError
from herder.fleet.member import Member
from herder.fleet.worker import Worker
from herder.formats.base import ModelFormat
from herder.pipeline.pool import Objection, Pool
from herder.pipeline.split.pairing import kinds, pairs, serves_alone
from herder.pipeline.split.waitlist import Waitlist
from herder.settings.split import SplitSettings


class SplitPool(Pool):
    """Its `available` and `candidates` are decode workers, which answer the client."""

    topology = "pd"

    def __init__(
        self, model: str, format: ModelFormat | None, refresh: Callable[[], None], settings: SplitSettings
    ) -> None:
        self.prefill, self.decode, self.encode = (Pool(model, format, refresh) for _ in range(3))
        self.waitlist = Waitlist()
        self._settings = settings
        super().__init__(model, format, refresh)

    def fill(self, members: Sequence[Member]) -> None:
        super().fill(members)
        for role, pool in (("prefill", self.prefill), ("decode", self.decode), ("encode", self.encode)):
            pool.fill([member for member in members if member.worker.role == role])
        self.prefill_kinds, self.decode_kinds = kinds(self.prefill.members), kinds(self.decode.members)
        self.encoder_kinds = kinds(self.encode.members)
        self.uniform = all(pairs(one, other) for one in self.prefill_kinds for other in self.decode_kinds)
        """Whether any prefill worker pairs with any decode worker."""
        self.encodes = bool(self.encoder_kinds) or self._settings.epd_disaggregation
        """Whether media goes to encoders."""
        prefills, alone = kinds(self.prefill.available), self._settings.pd_split_min_tokens > 0
        self.available = [
            decode
            for decode in self.decode.available
            if any(pairs(prefill, decode) for prefill in prefills) or (alone and serves_alone(decode))
        ]

    @property
    def ready(self) -> bool:
        return bool(self.available and (self.encode.available or not self._settings.epd_disaggregation))

    def longest_context(self, format: ModelFormat) -> int:
        return min(self.decode.longest_context(format), self.prefill.longest_context(format))

    def objection(self, objection: Objection) -> HerderError | None:
        return self.decode.objection(objection) or self.prefill.objection(objection)

    def has_trusted(self) -> bool:
        return self.decode.has_trusted() and self.prefill.has_trusted()

    def candidates(
        self, objection: Objection, avoid: Collection[Worker] = (), strict: bool = True
    ) -> Sequence[Worker]:
        return self.decode.candidates(objection, avoid, strict)
