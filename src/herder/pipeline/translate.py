"""The translate lane: the request is worded in a dialect that the worker speaks, and its stream is read."""

from collections.abc import Awaitable, Mapping
from functools import cached_property
from typing import cast

import msgspec
from msgspec.structs import replace

from herder.api.sse import EventSplitter
from herder.api.upstream.base import ErrorEvent, Json, StreamReader, Upstream
from herder.api.upstream.dialects import upstream_for
from herder.core.capabilities import Capabilities, EngineInfo
from herder.core.errors import HerderError, Unsupported, WorkerError
from herder.core.events import Events
from herder.core.request import Request
from herder.engines.base import Posts
from herder.engines.failures import http_refusal
from herder.fleet.lease import Lease
from herder.formats.chat.system_messages import fold, merge_opening, opening_count
from herder.pipeline.recording import Recording
from herder.pipeline.relay import MAX_ERROR_BYTES, Original, Relay, is_stream, unusable
from herder.pipeline.run import Run
from herder.routing.query import Query

MAX_UNSEEN_BYTES = 2**28
"""Of one stream whose events are held back. It comes to about a million tokens."""


def for_unknown_template(request: Request) -> Request:
    """With one system message at most, at the top: many templates hoist, drop or refuse any other."""
    messages = merge_opening(request.messages)
    return replace(request, messages=fold(messages, opening_count(messages)))


class Translation:
    """An answer that the caller does not stream is held back, so that a failed one can start again."""

    resuming = False

    def __init__(self, run: Run, events: Events) -> None:
        self._run = run
        self._events = events
        self._worded: dict[Capabilities, tuple[Upstream, Json]] = {}
        self._shown = False
        self.query = Query(model=run.pool.model, call=run.call, request=run.request)

    def objection(self, info: EngineInfo) -> HerderError | None:
        try:
            self._word(info.capabilities)
        except Unsupported as error:
            return error
        return None

    def recover(self) -> bool:
        return not self._shown

    async def attempt(self, engine: object, lease: Lease) -> None:
        info = lease.worker.info
        upstream, body = self._word(info.capabilities)
        body = {"model": self._run.name_on(lease.worker), **body}
        limit = None if info.capabilities.hosted else body.get("max_tokens")
        # Agents ask for more tokens than a long prompt leaves room for, which some engines refuse.
        # With no limit they fill that room, as the token lane does.
        if limit is None or not info.context_length or limit < info.context_length:
            try:
                await self._post(engine, lease, upstream, body)
                return
            except WorkerError as error:
                if limit is None or error.code != "context_length_exceeded" or self._shown:
                    raise
        await self._post(engine, lease, upstream, body | {"max_tokens": None})

    def _word(self, can: Capabilities) -> tuple[Upstream, Json]:
        if can not in self._worded:
            upstream = upstream_for(self._run.request, can)
            self._worded[can] = upstream, upstream.body(for_unknown_template(self._run.request), can)
        return self._worded[can]

    async def _post(self, engine: object, lease: Lease, upstream: Upstream, body: Json) -> None:
        run = self._run
        recording = None if run.request.stream else Recording()
        reader = upstream.reader(run.request, recording or self._events)
        reply = _Reply(run, lease, reader)
        try:
            await cast(Posts, engine).post(upstream.path, msgspec.json.encode(body), reply, run.call)
            reply.end()
        except WorkerError:
            if not reader.finished:
                raise
        finally:
            if reader.begun:
                run.usage = lease.usage = reader.usage()
                self._shown = run.answering = recording is None or reader.finished
        reader.end()
        if recording:
            recording.play(self._events)


class RelayOrTranslation:
    """Relays to a worker that speaks the client's dialect, and translates for any other."""

    resuming = False

    def __init__(self, run: Run, original: Original, events: Events) -> None:
        self._relay = Relay(run, original)
        self._run, self._events = run, events
        self._original = original
        self.query = self._relay.query

    @cached_property
    def _translation(self) -> Translation:
        return Translation(self._run, self._events)

    def objection(self, info: EngineInfo) -> HerderError | None:
        if (refusal := self._relay.objection(info)) and (error := self._translation.objection(info)):
            if refusal.param:
                return refusal
            message = f"{error.message}, since {self._original.dialect.path} is translated for them"
            return Unsupported(message, param=error.param)
        return None

    def recover(self) -> bool:
        return self._relay.recover() and self._translation.recover()

    def attempt(self, engine: object, lease: Lease) -> Awaitable[None]:
        work = self._translation if self._relay.objection(lease.worker.info) else self._relay
        return work.attempt(engine, lease)


class _Reply:
    def __init__(self, run: Run, lease: Lease, reader: StreamReader) -> None:
        self._run = run
        self._lease = lease
        self._reader = reader
        self._splitter = EventSplitter()
        self._prefilled = False
        self._room = float("inf") if run.request.stream else MAX_UNSEEN_BYTES
        self._other = b""
        """A reply that is no stream."""

    def head(self, status: int, headers: Mapping[bytes, bytes]) -> None:
        self._status = status
        self._retry_after = headers.get(b"retry-after", b"")
        self._is_stream = is_stream(status, headers)

    def body(self, data: bytes) -> None:
        self._lease.worker.outputs += 1
        self._room -= len(data)
        if not self._is_stream:
            self._other += data
            if len(self._other) > MAX_ERROR_BYTES:
                self.end()
        elif self._room < 0:
            raise WorkerError(f"The worker's reply is over {MAX_UNSEEN_BYTES} bytes")
        elif events := self._splitter.feed(data):
            try:
                self._reader.feed(events)
            except ErrorEvent as event:
                raise http_refusal(None, event.data) from None
            if not self._prefilled and self._reader.begun:
                self._prefilled = True
                self._lease.prefilled(None)
                self._run.saw_output()

    def end(self) -> None:
        if self._status >= 300:
            raise http_refusal(self._status, self._other[:MAX_ERROR_BYTES], self._retry_after)
        if not self._is_stream:
            raise unusable(self._other, "The worker did not stream its reply")
        if self._splitter.rest().strip().endswith(b"}"):
            self.body(b"\n\n")
        if not self._reader.finished:
            raise WorkerError("The worker ended its reply without a finish reason")
