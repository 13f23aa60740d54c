"""What a transport's failure means for a request."""

import re
from types import TracebackType

import msgspec
from google.protobuf.message import DecodeError

from herder.api.openai_errors import error_message
from herder.core.errors import Fault, WorkerError
from herder.net.endpoint import NetworkError, Unanswered, Unconnected
from herder.net.grpc import Code, GrpcError
from herder.net.http2 import StreamReset

STATUS_OF_CODE = {
    Code.INVALID_ARGUMENT: 400,
    Code.FAILED_PRECONDITION: 400,
    Code.OUT_OF_RANGE: 400,
    Code.UNAUTHENTICATED: 401,
    Code.PERMISSION_DENIED: 403,
    Code.NOT_FOUND: 404,
    Code.ALREADY_EXISTS: 409,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.UNIMPLEMENTED: 501,
    Code.UNAVAILABLE: 503,
    Code.DEADLINE_EXCEEDED: 504,
    # The gateway never sees its own cancellations, so these are a server that stops or sheds calls.
    Code.CANCELLED: 503,
    Code.ABORTED: 503,
}
TOO_LONG = re.compile(
    r"maximum (context|model) length|model's context length|^prompt is too long", re.IGNORECASE
)
NO_SUCH_MODEL = re.compile(r"\b(model|adapter)\b.{0,300}(does not exist|not found)", re.IGNORECASE)
STATUS_OF_TYPE = {"invalid_request_error": 400, "rate_limit_error": 429, "overloaded_error": 529}
"""For error events that name no status."""


class _Details(msgspec.Struct):
    code: str | int | None = None
    param: str | None = None
    type: str | None = None


class _ErrorBody(_Details):
    error: _Details | str | None = None


def refusal(status: int, message: str, code: str | None = None) -> WorkerError:
    """A worker's answer with an error status."""
    fault = Fault.of_status(status)
    if status == 400 and TOO_LONG.search(message):
        code = "context_length_exceeded"
    elif status == 404 and NO_SUCH_MODEL.search(message):
        fault, code = Fault.STALE, "model_not_found"
    elif fault is not Fault.WORKER:
        code = code or ("invalid_request" if fault is Fault.CLIENT else "worker_busy")
    error = WorkerError(
        message or f"The worker answered with status {status}", fault, status=status, code=code
    )
    error.retry_after = 1 if fault is Fault.BUSY else None
    return error


def http_refusal(status: int | None, body: bytes, retry_after: bytes = b"") -> WorkerError:
    """From an error reply, or from an error event, which has no status unless it names one."""
    try:
        parsed = msgspec.json.decode(body, type=_ErrorBody)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        parsed = _ErrorBody()
    details = parsed.error if isinstance(parsed.error, _Details) else parsed
    message = error_message(body)
    if status is not None and (not message or 300 <= status < 400):  # A redirect's text is an address.
        message = f"The worker answered with status {status}"
    if status is None:
        status = (
            details.code if isinstance(details.code, int) else STATUS_OF_TYPE.get(details.type or "", 502)
        )
    code = details.code if isinstance(details.code, str) else None
    error = refusal(status if 400 <= status < 600 else 502, message, code)
    error.param = details.param
    if retry_after.strip().isdigit():
        error.retry_after = float(retry_after[:9])
    return error


def check_finish(reason: str) -> None:
    """Raises unless the answer ended as answers do."""
    if reason in ("abort", "cancelled"):
        raise WorkerError("The worker aborted the request", Fault.BUSY, status=503)
    if reason not in ("stop", "stop_word", "length"):
        raise WorkerError(f"The worker ended the request with the reason {reason!r}")


def _unreachable(error: NetworkError) -> WorkerError:
    status = 504 if isinstance(error, Unanswered) else 502
    failure = WorkerError(f"The worker failed: {error}", Fault.UNREACHABLE, status=status)
    failure.dispatched = not isinstance(error, Unconnected)
    return failure


class WorkerErrors:
    """A scope that the transports' exceptions leave as `WorkerError`s."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            return
        if isinstance(error, GrpcError):
            raise refusal(STATUS_OF_CODE.get(error.code, 500), str(error)) from error
        if isinstance(error, StreamReset):
            raise refusal(503, f"The worker failed: {error}") from error
        if isinstance(error, NetworkError):
            raise _unreachable(error) from error
        if isinstance(error, DecodeError):
            raise WorkerError("The worker failed: it sent a malformed message") from error
