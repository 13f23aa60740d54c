"""Failures, in no dialect's terms. Each dialect words them in its own shape."""

import enum


class SetupError(Exception):
    """The operator must change something. Commands print it as one line, with no traceback."""


class HerderError(Exception):
    """A request failed. The message reaches the client, so it holds no key or worker address."""

    status = 500
    code = "internal_error"

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        code: str | None = None,
        param: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status or self.status
        self.code = code or self.code
        self.param = param
        self.retry_after = retry_after


def internal_error(request_id: str) -> HerderError:
    """What a client is told of an exception that nobody expected."""
    return HerderError(f"The gateway failed; its log has the details under {request_id}")


class InvalidRequest(HerderError):
    status = 400
    code = "invalid_request"


class Unsupported(InvalidRequest):
    """No worker of the model could ever serve this request."""

    code = "unsupported_parameter"


class NotFound(HerderError):
    status = 404
    code = "not_found"


class Unavailable(HerderError):
    """The same request may succeed later."""

    status = 503
    code = "service_unavailable"


class Fault(enum.Enum):
    """Whose fault a failed attempt was, which decides on the retry and the breaker."""

    CLIENT = "client"  # Never retried, never held against the worker.
    BUSY = "busy"  # Retried elsewhere, never held against the worker.
    STALE = "stale"  # As BUSY, but never tried again: it no longer serves what it said, and is asked anew.
    WORKER = "worker"  # Retried elsewhere, and counted by the breaker.
    UNREACHABLE = "unreachable"  # As WORKER, and the worker is checked at once.

    @classmethod
    def of_status(cls, status: int) -> "Fault":
        if status in (408, 429, 503, 529):
            return cls.BUSY
        return cls.CLIENT if status < 500 or status == 501 else cls.WORKER


class WorkerError(HerderError):
    """One attempt on one worker failed."""

    status = 502
    code = "worker_error"
    dispatched = True
    """False if the worker never got the request."""

    def __init__(
        self, message: str, fault: Fault = Fault.WORKER, *, status: int | None = None, code: str | None = None
    ) -> None:
        super().__init__(message, status=status, code=code)
        self.fault = fault
