"""Scripted failures name an HTTP status or a gRPC code, and work on either front."""

GRPC_CODES = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    409: "ABORTED",
    429: "RESOURCE_EXHAUSTED",
    500: "INTERNAL",
    501: "UNIMPLEMENTED",
    503: "UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


def grpc_code(status: int | str) -> str:
    if isinstance(status, str):
        return status
    return GRPC_CODES.get(status) or GRPC_CODES[400 if status < 500 else 500]


def http_status(status: int | str) -> int:
    if isinstance(status, int):
        return status
    return next((number for number, code in GRPC_CODES.items() if code == status), 500)
