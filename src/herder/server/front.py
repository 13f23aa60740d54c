"""What happens around every route: the call, the key check, hooks, errors, metrics and traces."""

import asyncio
import logging
import random
import re
import time
from collections.abc import Sequence

from herder.api.messages.dialect import MessagesDialect
from herder.api.messages.errors import error_body as anthropic_error_body
from herder.core.call import Call
from herder.core.errors import HerderError, NotFound, internal_error
from herder.core.extras import require_extra
from herder.core.metrics import Cell, Metrics, Series
from herder.core.reloader import Reloader
from herder.plugins.hooks import Hooks
from herder.server.access.browsers import Origins
from herder.server.access.guard import Guard
from herder.server.bodies import Bodies
from herder.server.connection import Handler
from herder.server.hooked import HookedVisit
from herder.server.incoming import Incoming
from herder.server.paths import Paths
from herder.server.reply import Reply
from herder.server.visit import Access, Route, Visit
from herder.settings.gateway import GatewaySettings
from herder.store.context import ContextHeaders

log = logging.getLogger(__name__)

REQUEST_ID = re.compile(r"[!-~]{1,128}")
FORWARDED = frozenset({"x-correlation-id", "traceparent", "tracestate", "x-smg-routing-key"})
FORWARDED_PREFIX = "x-request-id-"
CLIENT_LEFT = 499


class Front:
    def __init__(self, settings: GatewaySettings, metrics: Metrics, reloader: Reloader, hooks: Hooks) -> None:
        self._settings = settings
        self._metrics = metrics
        self._guard = Guard(settings, reloader)
        self._hooks = hooks if hooks.on_request or hooks.on_response else None
        self._tracing = None
        if settings.enable_trace:
            require_extra("otel")
            from herder.server.tracing import Tracing

            self._tracing = Tracing(settings.otlp_traces_endpoint.strip())
        self._id_headers = [name.strip().lower() for name in settings.request_id_headers]
        saved = settings.storage_context_headers
        self._context = ContextHeaders(saved) if saved else None
        self._bodies = Bodies(settings)
        self._open = 0
        self._idle: asyncio.Event | None = None
        self._requests = metrics.counter("smg_http_requests_total", "HTTP requests.", "method", "path")
        self._responses = metrics.counter(
            "smg_http_responses_total", "HTTP responses.", "path", "status_code", "error_code"
        )
        self._duration = metrics.histogram(
            "smg_http_request_duration_seconds", "HTTP requests, to their last byte.", "method", "path"
        )
        metrics.gauge("smg_http_connections_active", "Open HTTP requests.", read=lambda: [((), self._open)])

    def handler(self, routes: Sequence[Route]) -> Handler:
        async def refuse(visit: Visit) -> None:
            _answer_unrouted(visit, paths, self._guard.origins)

        table = [(route.method, route.path, self._handler(route)) for route in routes]
        public = {route.path for route in routes if route.method == "GET" and route.access is Access.PUBLIC}
        table += [
            ("HEAD", path, handle) for method, path, handle in table if method == "GET" and path in public
        ]
        as_openai = self._handler(Route("*", "other", refuse, Access.PUBLIC))
        as_anthropic = self._handler(Route("*", "other", refuse, Access.PUBLIC, anthropic_error_body))
        paths = Paths(table, lambda http: (as_anthropic if _speaks_messages(http) else as_openai)(http))
        return paths.dispatch

    async def wait_until_idle(self) -> None:
        while self._open:
            self._idle = asyncio.Event()
            await self._idle.wait()

    async def close(self) -> None:
        if self._tracing:
            await asyncio.to_thread(self._tracing.close)

    def _handler(self, route: Route) -> Handler:
        labels = (route.method, route.path)
        guard, stall_secs = self._guard, self._settings.client_stall_timeout_secs
        for_admins, for_clients = route.access is Access.ADMIN, route.access is Access.CLIENT
        for_pages = bool(self._settings.cors_allowed_origins) and not for_admins
        hooks = self._hooks if for_clients else None
        tracing = None if route.access is Access.PUBLIC else self._tracing

        def series_of(outcome: tuple[int, str]) -> tuple[Cell, Series]:
            responses = self._responses.cell((route.path, str(outcome[0]), outcome[1]))
            return responses, self._duration.series_of(labels)

        outcomes = self._metrics.by_key(series_of)

        async def handle(http: Incoming) -> None:
            started = time.monotonic()
            call = self._call(http, route, started)
            hooked = HookedVisit(http, call, stall_secs, self._bodies, hooks) if hooks else None
            visit = hooked or Visit(http, call, Reply(http, call, stall_secs), self._bodies)
            if tracing:
                tracing.begin(call, *labels)
            self._requests.add(labels)
            self._open += 1
            error_code = ""
            try:
                try:
                    if for_pages:
                        guard.origins.label(http, visit.reply)
                    if for_clients:
                        guard.admit_client(http, call)
                    elif for_admins:
                        await guard.admit_admin(http, call)
                    await (hooked.run(route) if hooked else route.handler(visit))
                except Exception as error:
                    if hooked:
                        hooked.let_go()
                    error_code = _fail(visit, route, error)
                if unread := visit.reply.finish():
                    await unread
                if visit.farewell:
                    await visit.farewell()
            finally:
                visit.close()
                status, seconds = visit.reply.status or CLIENT_LEFT, time.monotonic() - started
                responses, duration = outcomes[status, error_code]
                responses.value += 1
                duration.observe(seconds)
                if for_admins:
                    guard.audit(http, call, status)
                if tracing:
                    tracing.finish(call, status, error_code)
                if log.isEnabledFor(logging.DEBUG):
                    fields = {"status": status, "error_code": error_code, "seconds": round(seconds, 4)}
                    log.debug("%s %s", *labels, extra=call.logged | fields | {"tenant": call.account})
                self._open -= 1
                if self._idle and not self._open:
                    self._idle.set()

        return handle

    def _call(self, http: Incoming, route: Route, now: float) -> Call:
        headers = http.headers
        forwarded = {}
        for name in headers:
            if name in FORWARDED or name.startswith(FORWARDED_PREFIX):
                forwarded[name] = headers[name]
        for name in filter(headers.__contains__, self._id_headers):
            if REQUEST_ID.fullmatch(request_id := headers[name]):
                break
        else:
            request_id = route.id_prefix + random.getrandbits(96).to_bytes(12).hex()
        forwarded["x-request-id"] = request_id
        deadline = now + self._settings.request_timeout_secs
        call = Call(request_id, route.endpoint, deadline, headers, forwarded)
        if self._context:
            call.storage_context = self._context.read(headers)
        return call


def _fail(visit: Visit, route: Route, cause: Exception) -> str:
    if isinstance(cause, HerderError):
        error = cause
    else:
        if not visit.http.connection.transport.is_closing():
            log.error("Request %s failed", visit.call.id, exc_info=cause, extra=visit.call.logged)
        error = internal_error(visit.call.id)
    cause.__traceback__ = None  # A frame that holds the error would be a cycle, and keep the request.
    if not visit.reply.status:
        visit.reply.send_error(error, route.error_body(error))
    elif visit.reply.streaming and visit.fail_stream:
        visit.fail_stream(error)
    return error.code


def _speaks_messages(http: Incoming) -> bool:
    return "anthropic-version" in http.headers or f"{http.path}/".startswith(f"{MessagesDialect.path}/")


def _answer_unrouted(visit: Visit, paths: Paths, origins: Origins) -> None:
    http = visit.http
    if http.fault:
        raise http.fault
    path = http.path[:200]
    if allowed := ", ".join(paths.methods(http.escaped_path)):
        if http.method == "OPTIONS" and "origin" in http.headers and origins.allow(http):
            return origins.answer_preflight(http, visit.reply, allowed)
        visit.reply.add_header("allow", allowed)
        raise HerderError(f"{path} takes {allowed}, not {http.method}", status=405, code="method_not_allowed")
    near = [each for each in (f"/v1{path}", path.removeprefix("/v1"), path.rstrip("/")) if each != path]
    known = [each for each in near if paths.methods(each)]
    hint = f"; did you mean {known[0]}?" if known else ""
    raise NotFound(f"Unknown URL: {http.method} {path}{hint}", code="unknown_url")
