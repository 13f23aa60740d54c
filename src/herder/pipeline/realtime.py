"""A Realtime session: one lease, on which messages pass both ways until either side closes."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from typing import Protocol, cast
from urllib.parse import urlencode

from aiohttp import WSCloseCode, WSMsgType

from herder.api import realtime
from herder.core.capabilities import EngineInfo
from herder.core.errors import HerderError, WorkerError
from herder.core.racing import first_to_end
from herder.engines.base import OpensSockets, WorkerSocket
from herder.engines.redaction import Secrets
from herder.fleet.lease import Lease
from herder.pipeline.relay import is_unknown_path, lacks_route, route_objection
from herder.pipeline.run import Run
from herder.routing.query import Query

QUIET_SECS = 1.0
"""After this long with no message and no answer under way, a session counts as idle."""


class Caller(Protocol):
    async def accept(self, protocol: str | None = None) -> None: ...

    async def receive(self) -> tuple[bytes, bool] | None:
        """A message and whether it is binary, or None once the caller has closed."""

    def send(self, message: bytes, binary: bool = False) -> None: ...

    async def flushed(self) -> None: ...

    def close_with(self, code: int, reason: str = "") -> None: ...


class Session:
    """What the client asked for, and how its session stands."""

    def __init__(self, caller: Caller, query: Mapping[str, str], protocols: Sequence[str]) -> None:
        self.caller = caller
        self.query = query
        self.protocols = protocols
        self.watch: realtime.SessionWatch | None = None
        """Set once a worker has taken it."""
        self.messages = 0

    async def until_idle(self) -> None:
        seen = -1
        while seen != self.messages or self.watch is None or self.watch.answering:
            seen = self.messages
            await asyncio.sleep(QUIET_SECS)


class SessionRelay:
    resuming = False

    def __init__(self, run: Run, session: Session) -> None:
        self._run = run
        self._session = session
        self.query = Query(model=run.pool.model, call=run.call, request=run.request)

    def objection(self, info: EngineInfo) -> HerderError | None:
        return route_objection(self._run, info, realtime.NAME, realtime.PATH)

    def recover(self) -> bool:
        return not self._run.answering

    async def attempt(self, engine: object, lease: Lease) -> None:
        run, session = self._run, self._session
        name = run.name_on(lease.worker) or ""
        target = f"{realtime.PATH}?{urlencode({**session.query, 'model': name})}"
        secrets = run.pool.members[lease.worker].secrets
        try:
            async with cast(OpensSockets, engine).socket(target, session.protocols, run.call) as worker:
                run.answering, lease.usage = True, run.usage
                session.watch = watch = realtime.SessionWatch(run.usage)
                lease.prefilled(None)
                lease.worker.outputs += 1
                await session.caller.accept(worker.protocol)
                await first_to_end(self._to_worker(worker, name), self._to_caller(worker, watch, secrets))
        except WorkerError as error:
            # An engine's web framework refuses a WebSocket on an unknown path with a 403.
            forbidden = error.status == 403 and not lease.worker.info.capabilities.hosted
            if forbidden or is_unknown_path(error):
                raise lacks_route(run, realtime.PATH) from None
            raise

    async def _to_worker(self, worker: WorkerSocket, name: str) -> None:
        session = self._session
        while received := await session.caller.receive():
            message, binary = received
            session.messages += 1
            if not binary:
                message = realtime.with_model(message, session.query.get("model", name), name)
            # If the worker has gone, the other direction finds out how.
            with contextlib.suppress(ConnectionError):
                await worker.send_frame(message, WSMsgType.BINARY if binary else WSMsgType.TEXT)

    async def _to_caller(self, worker: WorkerSocket, watch: realtime.SessionWatch, secrets: Secrets) -> None:
        session, caller = self._session, self._session.caller
        while (message := await worker.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
            session.messages += 1
            data, binary = cast(bytes, message.data), message.type is WSMsgType.BINARY
            if not binary:
                watch.scan(data)
                data = secrets.masked_event(data)
            caller.send(data, binary)
            await caller.flushed()
        if message.type is not WSMsgType.CLOSE or message.data == WSCloseCode.INTERNAL_ERROR:
            raise WorkerError("The worker failed in the middle of the session")
        caller.close_with(message.data or WSCloseCode.OK, secrets.masked(message.extra or ""))
