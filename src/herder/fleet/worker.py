"""One worker, as placement sees it."""

import enum
import uuid
from collections.abc import Sequence

from herder.core.capabilities import Capabilities, EngineInfo, Load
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
        self.spec = spec
        self.info = info
        self.status = Status.PENDING
        self.load = 0
        """The leases that are held on it."""
        self.outputs = 0
        """Grows whenever it sends a piece of any answer."""
        self.reports: Sequence[Load] = ()
        """Its own latest load figures, one for each rank. Replaced, never changed in place."""

    @property
    def url(self) -> str:
        return self.spec.url
