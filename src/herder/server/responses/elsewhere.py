"""The background responses that peers generate."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Protocol

from herder.api.responses.shapes import Json
from herder.core.call import Call
from herder.peers.bus import ANSWER_SECS, Bus
from herder.server.responses.journal import Journal

Key = tuple[str, str]
"""A tenant, and a response's id."""


class Run(Protocol):
    journal: Journal

    def snapshot(self) -> Json: ...

    async def cancel(self) -> None: ...


class Elsewhere:
    def __init__(self, bus: Bus, own: Mapping[Key, Run]) -> None:
        async def snapshot(key: Key) -> list[Json]:
            return [own[key].snapshot()] if key in own else []

        async def cancel(key: Key) -> bool:
            if run := own.get(key):
                await run.cancel()
            return run is not None

        async def events(asked: tuple[Key, int]) -> tuple[list[bytes], bool]:
            key, first = asked
            if key not in own:
                return [], False
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(ANSWER_SECS / 2):
                    return (read := await own[key].journal.read(first)), bool(read)
            return [], True

        self._snapshots = bus.question("background snapshot", tuple[str, str], list[Json], snapshot)
        self._cancels = bus.question("background cancel", tuple[str, str], bool, cancel)
        self._events = bus.question("background events", tuple[Key, int], tuple[list[bytes], bool], events)

    async def find(self, call: Call, id: str) -> tuple[str, Json] | None:
        """The peer that runs it, and the response as it stands."""
        answers = await self._snapshots.ask((call.tenant, id))
        return next(((peer, found[0]) for peer, found in answers.items() if found), None)

    async def cancel(self, call: Call, id: str) -> None:
        await self._cancels.ask((call.tenant, id))

    async def events(self, peer: str, call: Call, id: str, first: int) -> list[bytes] | None:
        """Those from `first` on that come within a moment. None if that peer has no more to give."""
        events, going = (await self._events.ask(((call.tenant, id), first), [peer])).get(peer, ([], False))
        return events if going else None
