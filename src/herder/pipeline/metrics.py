"""The metrics of requests and their attempts, under SMG's names where it has one."""

import time
from collections.abc import Mapping

from msgspec import Struct

from herder.core.errors import HerderError, Unavailable, WorkerError
from herder.core.handoff import Role
from herder.core.metrics import Cell, Labels, Metrics, Series
from herder.fleet.member import Member
from herder.pipeline.run import Run

ROUTE = ("router_type", "backend_type", "model", "endpoint")


class _RouteSeries(Struct):
    labels: Labels
    requests: Cell
    read: Cell
    written: Cell
    cached: Cell
    first_token: Series
    per_token: Series
    generation: Series
    duration: Series


class RequestMetrics:
    def __init__(self, metrics: Metrics) -> None:
        counter, histogram = metrics.counter, metrics.histogram
        connected = (*ROUTE, "connection_mode")
        self._requests = counter("smg_router_requests_total", "Requests routed.", *connected, "streaming")
        self._errors = counter(
            "smg_router_request_errors_total", "Requests that failed.", *connected, "error_type"
        )
        self._duration = histogram("smg_router_request_duration_seconds", "Whole requests.", *connected)
        self._first_token = histogram("smg_router_ttft_seconds", "Time to the first token.", *ROUTE)
        self._per_token = histogram("smg_router_tpot_seconds", "Mean time for each further token.", *ROUTE)
        self._generation = histogram("smg_router_generation_duration_seconds", "Whole generations.", *ROUTE)
        self._tokens = counter("smg_router_tokens_total", "Tokens read and written.", *ROUTE, "token_type")
        self._cached = counter(
            "herder_cached_tokens_total", "Prompt tokens that workers had cached.", "model"
        )
        self._unknown = counter(
            "herder_unknown_fields_total", "Request fields that were ignored.", "endpoint"
        )
        self.repairs = counter(
            "herder_repaired_tool_calls_total", "Malformed arguments in a history, rendered as {}.", "model"
        )
        self._routes = metrics.by_key(self._series_of)

    def record(self, run: Run, started: float, error: BaseException | None) -> None:
        now, usage, request, call = time.monotonic(), run.usage, run.request, run.call
        call.usage.add(usage)
        series = self._routes[run.pool.labels, call.endpoint, run.connection_mode, request.stream]
        series.requests.value += 1
        series.read.value += usage.prompt_tokens
        series.written.value += usage.completion_tokens
        series.cached.value += usage.cached_tokens
        if request.unknown_fields and run.pool.format:
            self._unknown.add((call.endpoint,), request.unknown_fields)
        if (first := run.first_output) is not None:
            series.first_token.observe(first - started)
        if error is not None:
            self._errors.add((*series.labels, "timeout" if call.overdue else error_type(error)))
            return
        series.duration.observe(now - started)
        series.generation.observe(now - started)
        if first is not None and (gaps := usage.completion_tokens / request.choices - 1) > 0:
            series.per_token.observe((now - first) / gaps)

    def _series_of(self, key: tuple[Labels, str, str, bool]) -> _RouteSeries:
        pool, endpoint, connection_mode, streams = key
        route = (*pool, endpoint)
        connected = (*route, connection_mode)
        return _RouteSeries(
            labels=connected,
            requests=self._requests.cell((*connected, "true" if streams else "false")),
            read=self._tokens.cell((*route, "input")),
            written=self._tokens.cell((*route, "output")),
            cached=self._cached.cell(pool[-1:]),
            first_token=self._first_token.series_of(route),
            per_token=self._per_token.series_of(route),
            generation=self._generation.series_of(route),
            duration=self._duration.series_of(connected),
        )


class AttemptMetrics:
    def __init__(self, metrics: Metrics, policies: Mapping[Role, str]) -> None:
        counter = metrics.counter
        worker = ("worker_type", "connection_mode")
        self._policies = policies
        self._selections = counter(
            "smg_worker_selection_total", "Workers chosen.", *worker, "model", "policy"
        )
        self._requests = counter("smg_worker_requests_total", "Attempts on a worker.", "worker", "model")
        self._errors = counter("smg_worker_errors_total", "Attempts that failed.", *worker, "error_type")
        self._responses = counter(
            "smg_router_upstream_responses_total",
            "Workers' answers.",
            "router_type",
            "status_code",
            "error_code",
        )
        self.retries = counter("smg_worker_retries_total", "Further attempts.", "worker_type", "endpoint")
        self.exhausted = counter(
            "smg_worker_retries_exhausted_total", "Requests out of attempts.", "worker_type", "endpoint"
        )
        self.migrations = counter("herder_migrations_total", "Answers continued on another worker.", "model")
        self._starts = metrics.by_key(self._cells_for_starting)

    def started(self, run: Run, member: Member) -> None:
        selections, requests = self._starts[member, member.worker.role, run.pool.model]
        selections.value += 1
        requests.value += 1

    def succeeded(self, run: Run) -> None:
        self._responses.add((run.pool.labels[0], "200", ""))

    def failed(self, run: Run, member: Member, error: WorkerError) -> None:
        self._responses.add((run.pool.labels[0], str(error.status), error.fault.value))
        self._errors.add((member.worker.role, member.connection_mode, error_type(error)))

    def _cells_for_starting(self, key: tuple[Member, Role, str]) -> tuple[Cell, Cell]:
        member, role, model = key
        selections = self._selections.cell((role, member.connection_mode, model, self._policies[role]))
        return selections, self._requests.cell((member.worker.url, model))


def error_type(error: BaseException) -> str:
    if not isinstance(error, HerderError):
        return "internal_error" if isinstance(error, Exception) else "cancelled"
    if error.status == 504:
        return "timeout"
    if isinstance(error, Unavailable):
        return "no_workers"
    return "validation_error" if error.status in (400, 404, 413, 422) else "backend_error"
