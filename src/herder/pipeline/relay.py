"""The relay lane: the client's own body goes to an HTTP worker, and the reply's bytes come back."""

import asyncio
import re
from codecs import BOM_UTF8
from collections.abc import Awaitable, Mapping
from typing import cast

import msgspec

from herder.api.base import Relayable, StreamWatch
from herder.api.multipart import Form
from herder.api.patch import patch_body
from herder.api.sse import EventSplitter, split_events
from herder.api.upstream.parameters import for_tokens_only
from herder.core.call import Call
from herder.core.capabilities import EngineInfo
from herder.core.errors import Fault, HerderError, Unsupported, WorkerError
from herder.core.events import Output, Usage
from herder.engines.base import Posts, PostsForms
from herder.engines.failures import http_refusal
from herder.fleet.lease import Lease
from herder.net.http1 import ReplySink
from herder.pipeline.run import Run
from herder.routing.query import Query

MAX_REPLY_BYTES = 2**30
MAX_ERROR_BYTES = 2**16
FRAMING = frozenset({b"content-length", b"transfer-encoding"})
GAVE_UP = re.compile(rb'"finish_reason": ?(\{"type": ?)?"(abort|error)"')
"""Model text cannot imitate it, since JSON escapes quotes."""
_ERROR_KEY = rb'\s*"(?:error"\s*:\s*(?:\{\s*"|"[^"])|(?:type|object)"\s*:\s*"error")'
_OPENS_AS_ERROR = re.compile(rb"\s*\{" + _ERROR_KEY)
_OPENS_AS_ANSWER = re.compile(rb"(?:%b)?\s*(?:\[|\{(?!%b))" % (BOM_UTF8, _ERROR_KEY))


def is_stream(status: int, headers: Mapping[bytes, bytes]) -> bool:
    """Of the reply to a request for a stream. Simple servers label theirs as plain text, or not at all."""
    return status == 200 and b"json" not in headers.get(b"content-type", b"").lower()


def unusable(body: bytes, otherwise: str) -> WorkerError:
    """For a 200 that is not what was asked for. Some providers send their errors so."""
    return (
        http_refusal(None, body[:MAX_ERROR_BYTES]) if _OPENS_AS_ERROR.match(body) else WorkerError(otherwise)
    )


class Original:
    """A request as the client sent it, for a worker that speaks the same dialect."""

    takes_text = False
    """Whether the answer may be other than JSON."""

    def __init__(self, dialect: Relayable, body: bytes, model: str | None, output: Output) -> None:
        self.dialect = dialect
        self.body = body.removeprefix(BOM_UTF8)
        self.model = model
        """As the body names it."""
        self.output = output
        self.answered = False
        """The worker's own reply went to the client, whole or in part."""
        self.watch: StreamWatch | None = None

    def post(self, engine: object, model: str | None, sink: ReplySink, call: Call) -> Awaitable[None]:
        body = self.body if model == self.model else patch_body(self.body, {"model": model})
        return cast(Posts, engine).post(self.dialect.path, body, sink, call)


class OriginalForm(Original):
    takes_text = True

    def __init__(self, dialect: Relayable, form: Form, model: str | None, output: Output) -> None:
        super().__init__(dialect, form.body, model, output)
        self._form = form

    async def post(self, engine: object, model: str | None, sink: ReplySink, call: Call) -> None:
        form, body = self._form, self._form.body
        if model and model != self.model:
            body = await asyncio.to_thread(form.with_text, "model", model)
        await cast(PostsForms, engine).post_form(self.dialect.path, body, form.content_type, sink, call)


def unserved(run: Run, path: str) -> Unsupported:
    return Unsupported(f"The workers of the model {run.pool.model!r} do not serve {path}")


def route_objection(run: Run, info: EngineInfo, dialect: str, path: str) -> HerderError | None:
    return None if dialect in info.capabilities.dialects else unserved(run, path)


def is_unknown_path(error: WorkerError) -> bool:
    return error.status in (404, 405) and error.fault is Fault.CLIENT


def lacks_route(run: Run, path: str) -> WorkerError:
    """Another worker is tried, and this one is not blamed."""
    error = unserved(run, path)
    return WorkerError(error.message, Fault.STALE, status=error.status, code=error.code)


class Relay:
    resuming = False

    def __init__(self, run: Run, original: Original) -> None:
        self._run = run
        self._original = original
        self.query = Query(run.pool.model, run.call, run.request)

    def objection(self, info: EngineInfo) -> HerderError | None:
        dialect = self._original.dialect
        if own := for_tokens_only(self._run.request):
            return Unsupported(f"The workers of this model cannot honour {own[0]}", param=own[0])
        return route_objection(self._run, info, dialect.name, dialect.path)

    def recover(self) -> bool:
        return not self._original.answered

    async def attempt(self, engine: object, lease: Lease) -> None:
        run, original = self._run, self._original
        reply = _Reply(run, original, lease)
        try:
            await original.post(engine, run.name_on(lease.worker), reply, run.call)
            reply.end()
        except WorkerError as error:
            if original.dialect.depends_on_model and is_unknown_path(error):
                raise lacks_route(run, original.dialect.path) from None
            if not reply.finished:
                raise
        finally:
            if original.answered:
                run.usage = lease.usage = reply.usage()


class _Reply:
    """Holds the reply back until its first whole event, or its end, so that a failure can be retried."""

    def __init__(self, run: Run, original: Original, lease: Lease) -> None:
        self._run = run
        self._original = original
        self._lease = lease
        self._member = run.pool.members[lease.worker]
        self._write = original.output.write
        self._watch: StreamWatch | None = None
        self._flowing = False
        self._pieces: list[bytes] = []
        self._size = 0

    @property
    def finished(self) -> bool:
        watch = self._watch
        return self._flowing and watch is not None and watch.finished and not watch.failed

    def head(self, status: int, headers: Mapping[bytes, bytes]) -> None:
        self._status = status
        self._headers = headers
        if self._run.request.stream and is_stream(status, headers):
            self._watch = self._original.dialect.watch(self._run.request)
            self._splitter = EventSplitter()

    def body(self, data: bytes) -> None:
        self._lease.worker.outputs += 1
        if (watch := self._watch) is None:
            self._collect(data)
        elif events := self._splitter.feed(data):
            events = watch.scan(events)
            if watch.failed:
                if self._flowing:
                    mask = self._member.secrets.masked_event
                    self._write(b"".join(mask(event) for event, _, _ in split_events(events)))
                raise _failure_in(events)
            if self._flowing:
                self._write(events)
            elif b"data:" in events:
                self._flowing = True
                self._original.watch = watch
                self._begin_answer()
                self._write(events)

    def end(self) -> None:
        if self._watch is not None:
            if self._splitter.rest().strip().endswith((b"]", b"}")):
                self.body(b"\n\n")
            self.body(self._watch.missing_end())
            if not self.finished:
                raise WorkerError("The worker ended its reply without a finish reason")
            return
        self._pieces = [body := b"".join(self._pieces)]
        if self._status >= 300:
            raise http_refusal(self._status, body, self._headers.get(b"retry-after", b""))
        if self._run.request.stream:
            raise unusable(body, "The worker did not stream its reply")
        if not _OPENS_AS_ANSWER.match(body) and (
            not self._may_be_other_than_json() or _OPENS_AS_ERROR.match(body)
        ):
            raise unusable(body, "The worker's reply is not JSON")
        if FRAMING.isdisjoint(self._headers) and _is_cut(body):
            raise WorkerError("The worker closed the connection in the middle of its reply")
        if GAVE_UP.search(body):
            raise _failure_in(b"")
        self._begin_answer()
        content_type = self._headers.get(b"content-type", b"application/json").decode("latin-1")
        self._original.output.send(body, self._status, content_type)

    def usage(self) -> Usage:
        if self._watch:
            return self._watch.usage()
        return self._original.dialect.read_usage(self._pieces[0], self._run.request.n)

    def _may_be_other_than_json(self) -> bool:
        """A transcription may be text, and embeddings may be bytes."""
        return self._original.takes_text or b"octet-stream" in self._headers.get(b"content-type", b"")

    def _collect(self, data: bytes) -> None:
        self._pieces.append(data)
        self._size += len(data)
        if self._status >= 300 and self._size > MAX_ERROR_BYTES:
            raise http_refusal(self._status, b"".join(self._pieces)[:MAX_ERROR_BYTES])
        if self._size > MAX_REPLY_BYTES:
            raise WorkerError(f"The worker's reply is over {MAX_REPLY_BYTES} bytes")

    def _begin_answer(self) -> None:
        self._original.answered = self._run.answering = True
        self._lease.prefilled(None)
        if self._flowing:
            self._run.saw_output()


def _failure_in(events: bytes) -> WorkerError:
    lines = [line for line in events.splitlines() if line.startswith(b"data:") and b'"error"' in line]
    if lines and not GAVE_UP.search(lines[-1]):
        return http_refusal(None, lines[-1].removeprefix(b"data:"))
    return WorkerError("The worker gave up on the request")


def _is_cut(body: bytes) -> bool:
    try:
        msgspec.json.decode(body, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError) as error:
        return "truncated" in str(error)
    return False
