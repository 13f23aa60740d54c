"""What happens around every route: the call, the key check, hooks, errors, metrics and traces."""

import asyncio
import logging
import random
import re
import time
from collections.abc import Awaitable, Callable, Sequence

from aiohttp import web

from herder.core.call import Call
from herder.core.errors import HerderError, NotFound, internal_error
from herder.core.extras import require_extra
from herder.core.metrics import Metrics
from herder.core.reloader import Reloader
from herder.plugins.hooks import Hooks
from herder.server.access.browsers import Origins
from herder.server.access.guard import Guard
from herder.server.bodies import Bodies
from herder.server.hooked import HookedVisit
from herder.server.reply import Reply
from herder.server.visit import Access, Route, Visit
from herder.settings.gateway import GatewaySettings
from herder.store.context import ContextHeaders

log = logging.getLogger(__name__)

REQUEST_ID = re.compile(r"[!-~]{1,128}")
FORWARDED = frozenset({"x-correlation-id", "traceparent", "tracestate", "x-smg-routing-key"})
ANY_PATH = "/{unknown:.*}"
CLIENT_LEFT = 499


class Front:
    def __init__(self, settings: GatewaySettings, metrics: Metrics, reloader: Reloader, hooks: Hooks) -> None:
        self._settings = settings
        self._guard = Guard(settings, reloader)
        self._hooks = hooks if hooks.on_request or hooks.on_response else None
        self._tracing = None
        if settings.enable_trace:
            require_extra("otel")
            from herder.server.tracing import Tracing

            self._tracing = Tracing(settings.otlp_traces_endpoint.strip())
        self._context = ContextHeaders(settings.storage_context_headers)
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

    def application(self, routes: Sequence[Route]) -> web.Application:
        app = web.Application()
        for route in routes:
            app.router.add_route(route.method, route.path, self._handler(route))
            if route.method == "GET" and route.access is Access.PUBLIC:
                app.router.add_route("HEAD", route.path, self._handler(route))
        unknown = Route("*", ANY_PATH, _unknown_route(routes, self._guard.origins), Access.PUBLIC)
        app.router.add_route("*", ANY_PATH, self._handler(unknown))
        return app

    async def wait_until_idle(self) -> None:
        while self._open:
            self._idle = asyncio.Event()
            await self._idle.wait()

    async def close(self) -> None:
        if self._tracing:
            await asyncio.to_thread(self._tracing.close)

    def _handler(self, route: Route) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
        labels = (route.method, "other" if route.path == ANY_PATH else route.path)
        guard, stall_secs = self._guard, self._settings.client_stall_timeout_secs
        hooks = self._hooks if route.access is Access.CLIENT else None
        tracing = None if route.access is Access.PUBLIC else self._tracing

        async def handle(http: web.Request) -> web.StreamResponse:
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
                    if route.access is Access.ADMIN:
                        await guard.admit_admin(http, call)
                    else:
                        guard.origins.label(http, visit.reply)
                        if route.access is Access.CLIENT:
                            guard.admit_client(http, call)
                    await (hooked.run(route) if hooked else route.handler(visit))
                except Exception as error:
                    if hooked:
                        hooked.let_go()
                    error_code = _fail(visit, route, error)
                return await visit.reply.finish()
            finally:
                visit.close()
                status, seconds = visit.reply.status or CLIENT_LEFT, time.monotonic() - started
                self._responses.add((labels[1], str(status), error_code))
                self._duration.observe(labels, seconds)
                if route.access is Access.ADMIN:
                    guard.audit(http, call, status)
                if tracing:
                    tracing.finish(call, status, error_code)
                if log.isEnabledFor(logging.DEBUG):
                    fields = {"status": status, "error_code": error_code, "seconds": round(seconds, 4)}
                    log.debug("%s %s", *labels, extra=call.logged | fields | {"tenant": call.account})
                self._open -= 1
                if not self._open and self._idle:
                    self._idle.set()

        return handle

    def _call(self, http: web.Request, route: Route, now: float) -> Call:
        headers = http.headers
        for name in self._settings.request_id_headers:
            if (request_id := headers.get(name)) and REQUEST_ID.fullmatch(request_id):
                break
        else:
            request_id = f"{route.id_prefix}{random.getrandbits(96):024x}"
        forwarded = {"x-request-id": request_id}
        for name in headers:
            name = name.lower()
            if name in FORWARDED or name.startswith("x-request-id-"):
                forwarded[name] = headers[name]
        deadline = now + self._settings.request_timeout_secs
        return Call(
            id=request_id,
            endpoint=route.endpoint,
            deadline=deadline,
            headers=headers,
            forwarded=forwarded,
            storage_context=self._context.read(headers),
        )


def _fail(visit: Visit, route: Route, cause: Exception) -> str:
    if isinstance(cause, HerderError):
        error = cause
    else:
        if visit.http.transport is not None:
            log.error("Request %s failed", visit.call.id, exc_info=cause, extra=visit.call.logged)
        error = internal_error(visit.call.id)
    if not visit.reply.status:
        visit.reply.send_error(error, route.error_body(error))
    elif visit.reply.streaming and visit.fail_stream:
        visit.fail_stream(error)
    return error.code


def _unknown_route(routes: Sequence[Route], origins: Origins) -> Callable[[Visit], Awaitable[None]]:
    patterns = [(re.compile(re.sub(r"\{[^}]*\}", "[^/]+", route.path)), route.method) for route in routes]

    async def refuse(visit: Visit) -> None:
        method, path = visit.http.method, visit.http.path[:200]
        if allowed := ", ".join(sorted({each for pattern, each in patterns if pattern.fullmatch(path)})):
            if method == "OPTIONS" and "origin" in visit.http.headers and origins.allow(visit.http):
                return origins.answer_preflight(visit.http, visit.reply, allowed)
            visit.reply.add_header("allow", allowed)
            raise HerderError(f"{path} takes {allowed}, not {method}", status=405, code="method_not_allowed")
        near = [each for each in (f"/v1{path}", path.removeprefix("/v1"), path.rstrip("/")) if each != path]
        known = [each for each in near if any(pattern.fullmatch(each) for pattern, _ in patterns)]
        hint = f"; did you mean {known[0]}?" if known else ""
        raise NotFound(f"Unknown URL: {method} {path}{hint}", code="unknown_url")

    return refuse
