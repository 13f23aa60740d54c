"""One process's ties to the others."""

import asyncio
import hashlib
import time
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import Struct, field

from herder.core.extras import require_extra
from herder.core.metrics import Metrics
from herder.peers.bus import Bus
from herder.peers.door import Door
from herder.peers.hub import HubLink
from herder.peers.limits import Limits
from herder.peers.shared_limits import Owner, SharedLimits
from herder.peers.stopping import stop
from herder.peers.table import Table

if TYPE_CHECKING:
    from herder.peers.redis_link import RedisLink

T = TypeVar("T")


def new_name() -> str:
    return uuid.uuid4().hex[:16]


class Kinship(Struct, frozen=True):
    """What the processes of one gateway have in common."""

    hub: Door | None = None
    name: str = field(default_factory=new_name)
    started: float = field(default_factory=time.time)


class Peers:
    def __init__(self, state_url: str | None, kinship: Kinship, metrics: Metrics) -> None:
        self.kinship = kinship
        self.bus = bus = Bus(new_name())
        self.secret = uuid.UUID(bytes=hashlib.sha256((state_url or kinship.name).encode()).digest()[:16])
        """The same for all peers, and unknown to clients."""
        self.hub = HubLink(bus) if kinship.hub else None
        self._tables: list[Table[Any]] = []
        self._redis: RedisLink | None = None
        self._tasks: list[asyncio.Task[None]] = []
        if state_url:
            require_extra("redis")
            from herder.peers import redis_link

            self._redis = redis = redis_link.RedisLink(state_url, bus, kinship.name, self._tables)
            if self.hub:
                self.hub.on_death = redis.bury
            description = "1 while the Redis of --state-url answers."
            metrics.gauge("herder_shared_state_up", description, read=lambda: [((), redis.up)], summed=False)
        owners: list[Owner] = [owner for owner in (self._redis, self.hub) if owner]
        self.limits = SharedLimits(bus, owners) if owners else Limits()
        metrics.gauge("herder_processes", "This gateway's processes.", read=lambda: [((), 1)])
        metrics.gauge(
            "herder_peers",
            "Other processes within reach, of all replicas.",
            read=lambda: [((), len(bus.peers))],
            summed=False,
        )

    @property
    def shared_state(self) -> str | None:
        return None if self._redis is None else "up" if self._redis.up else "down"

    def table(self, name: str, kind: type[T], changed: Callable[[str, T | None, float], None]) -> Table[T]:
        """Declared before `start`."""
        self._tables.append(table := Table(self.bus, name, kind, changed))
        return table

    async def start(self) -> None:
        """When it returns, the tables hold what the peers within reach have."""
        if self.hub and self.kinship.hub:
            if not self._redis:  # The hub hears of no other replica's deletions, so it would undo them.
                self.hub.keep(self._tables)
            await self.hub.open(self.kinship.hub)
            await asyncio.gather(*(table.settled() for table in self._tables))
        if self._redis:
            self._tasks.append(asyncio.create_task(self._redis.run()))
            await self._redis.tried.wait()
        if isinstance(self.limits, SharedLimits):
            self._tasks.append(asyncio.create_task(self.limits.run()))

    async def close(self) -> None:
        await stop(self._tasks)
        await self.bus.close()
        if self._tasks and isinstance(self.limits, SharedLimits):
            await self.limits.settle()
        if self._redis:
            await self._redis.close()
        if self.hub:
            self.hub.close()
