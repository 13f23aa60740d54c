"""The metrics of requests and their attempts, under SMG's names where it has one."""

import time
from collections.abc import Mapping

from herder.core.errors import HerderError, Unavailable, WorkerError
from herder.core.handoff import Role
from herder.core.metrics import Metrics
from herder.fleet.member import Member
from herder.pipeline.run import Run

ROUTE = ("router_type", "backend_type", "model", "endpoint")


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

    def record(self, run: Run, started: float, error: BaseException | None) -> None:
        now, usage = time.monotonic(), run.usage
        run.call.usage.add(usage)
        route = (_router_type(run), run.pool.topology, run.pool.model, run.call.endpoint)
        connected = (*route, run.connection_mode)
        self._requests.add((*connected, "true" if run.request.stream else "false"))
        self._tokens.add((*route, "input"), usage.prompt_tokens)
        self._tokens.add((*route, "output"), usage.completion_tokens)
        self._cached.add((run.pool.model,), usage.cached_tokens)
        if run.request.unknown_fields and run.pool.format:
            self._unknown.add((run.call.endpoint,), run.request.unknown_fields)
        if run.first_output is not None:
            self._first_token.observe(route, run.first_output - started)
        if error is not None:
            self._errors.add((*connected, "timeout" if run.call.overdue else error_type(error)))
            return
        self._duration.observe(connected, now - started)
        self._generation.observe(route, now - started)
        if run.first_output is not None and (gaps := usage.completion_tokens / run.request.choices - 1) > 0:
            self._per_token.observe(route, (now - run.first_output) / gaps)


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

    def started(self, run: Run, member: Member) -> None:
        worker, model = member.worker, run.pool.model
        self._selections.add((worker.role, member.connection_mode, model, self._policies[worker.role]))
        self._requests.add((worker.url, model))

    def succeeded(self, run: Run) -> None:
        self._responses.add((_router_type(run), "200", ""))

    def failed(self, run: Run, member: Member, error: WorkerError) -> None:
        self._responses.add((_router_type(run), str(error.status), error.fault.value))
        self._errors.add((member.worker.role, member.connection_mode, error_type(error)))


def _router_type(run: Run) -> str:
    return "grpc" if run.pool.format else "http"


def error_type(error: BaseException) -> str:
    if not isinstance(error, HerderError):
        return "internal_error" if isinstance(error, Exception) else "cancelled"
    if error.status == 504:
        return "timeout"
    if isinstance(error, Unavailable):
        return "no_workers"
    return "validation_error" if error.status in (400, 404, 413, 422) else "backend_error"
