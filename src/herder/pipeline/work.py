"""What an attempt does with its workers, whatever the lane and the topology."""

from collections.abc import Awaitable
from typing import Protocol

from herder.core.capabilities import EngineInfo
from herder.core.errors import HerderError
from herder.fleet.lease import Lease
from herder.routing.query import Query


class Work(Protocol):
    query: Query

    def objection(self, info: EngineInfo) -> HerderError | None: ...

    def attempt(self, engine: object, lease: Lease) -> Awaitable[None]:
        """`engine` is that of the lease's worker, or one that stands for all legs of a split request."""

    def recover(self) -> bool:
        """Prepares for another attempt after a failure, if that can still give the right answer."""

    @property
    def resuming(self) -> bool:
        """Whether the next attempt continues an answer."""
