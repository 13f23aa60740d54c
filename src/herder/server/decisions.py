"""What the routers of a gateway's processes know together."""

from operator import attrgetter

from herder.fleet.registry import Fleet
from herder.fleet.worker import Worker
from herder.peers.bus import Bus
from herder.routing.explanation import Explanation
from herder.routing.router import Router

_AGE = attrgetter("age_secs")


class Decisions:
    def __init__(self, router: Router, fleet: Fleet, bus: Bus) -> None:
        async def recent(limit: int) -> list[Explanation]:
            return router.recent(limit)

        async def explain(request_id: str) -> list[Explanation]:
            return [found] if (found := router.explain(request_id)) else []

        async def available(_: bool) -> set[str]:
            return {member.worker.url for member in fleet.members.values() if member.available}

        def flushed(_: str, url: str) -> None:
            if member := fleet.at(url):
                fleet.cache_lost(member.worker)

        self._fleet = fleet
        self._recent = bus.question("recent decisions", int, list[Explanation], recent)
        self._explain = bus.question("decision", str, list[Explanation], explain)
        self._available = bus.question("available workers", bool, set[str], available)
        self._flushes = bus.channel("cache flushed", str, flushed)

    async def recent(self, limit: int) -> list[Explanation]:
        """Newest first."""
        answers = await self._recent.ask_processes(limit)
        return sorted((one for answer in answers for one in answer), key=_AGE)[:limit]

    async def explain(self, request_id: str) -> Explanation | None:
        answers = await self._explain.ask_processes(request_id)
        return min((one for answer in answers for one in answer), key=_AGE, default=None)

    async def knows_what_others_do(self) -> bool:
        """Whether each worker that another process can use is available here too."""
        own, *others = await self._available.ask_processes(True)
        return all(own >= theirs for theirs in others)

    def cache_flushed(self, worker: Worker) -> None:
        self._fleet.cache_lost(worker)
        self._flushes.send(worker.url)
