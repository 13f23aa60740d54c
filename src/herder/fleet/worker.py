"""One worker, as placement sees it."""

import enum
import uuid
from collections.abc import Sequence
from functools import cached_property

from msgspec.structs import replace

from herder.core.capabilities import Capabilities, EngineInfo, Load
from herder.core.handoff import KvFacts, Role
from herder.engines.urls import WorkerUrl, parse_worker_url
from herder.fleet.spec import WorkerSpec

UNDESCRIBED = EngineInfo(models=(), capabilities=Capabilities(), runtime="unknown")


class Status(enum.StrEnum):
    PENDING = "pending"
    READY = "ready"
    NOT_READY = "not_ready"
    FAILED = "failed"
    DRAINING = "draining"


class Worker:
    def __init__(self, spec: WorkerSpec, info: EngineInfo = UNDESCRIBED) -> None:
        self.id = str(uuid.uuid4())
        self.name = self.id
        """What logs call it."""
        self.spec = spec
        self.info = info
        self.status = Status.PENDING
        self.load = 0
        """The leases that are held on it, by this process or its peers."""
        self.peers_load = 0
        self.outputs = 0
        """Grows whenever it sends a piece of any answer."""
        self.reports: Sequence[Load] = ()
        """Its own latest load figures, one for each rank. Replaced, never changed in place."""

    @property
    def url(self) -> str:
        return self.spec.url

    @property
    def own_load(self) -> int:
        return self.load - self.peers_load

    @cached_property
    def address(self) -> WorkerUrl:
        return parse_worker_url(self.url)

    @property
    def role(self) -> Role:
        """One that was listed with no role, and can serve in only one, has that."""
        return self.info.kv.role or "regular" if self.spec.worker_type == "regular" else self.spec.worker_type

    @property
    def kv(self) -> KvFacts:
        """The operator's word, and else its own."""
        spec, own = self.spec, self.info.kv
        return replace(
            own,
            connector=spec.kv_connector or own.connector,
            engine_id=spec.kv_engine_id or own.engine_id,
            bootstrap_port=spec.bootstrap_port or own.bootstrap_port,
            pairing_protocol=spec.labels.get("pairing_protocol") or own.pairing_protocol,
        )

    @property
    def has_room(self) -> bool:
        """Whether it would run a further request at once, as far as it says."""
        most = self.info.max_running
        return most is None or self.load < most * (self.info.ranks if self.address.rank is None else 1)
