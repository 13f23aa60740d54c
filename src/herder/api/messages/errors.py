"""Errors in Anthropic's shape."""

import re

import msgspec

from herder.core.errors import HerderError

_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_TOO_LONG = "prompt is too long"
"""Claude Code compacts its history when an error opens with these words, and reads the figures after them."""
_LIMIT = re.compile(r"(?:length is|length of|length \(|limit of) ?(\d+)")
_LENGTH = re.compile(
    r"(?:prompt has( at least)?|resulted in|input \(|prompt \(length) ?(\d+)"
    r"|(\d+) (?:input tokens|in the messages)"
)


def error_body(error: HerderError) -> bytes:
    kind = _TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    message = _too_long(error.message) if error.code == "context_length_exceeded" else error.message
    details = {"type": kind, "message": message.encode(errors="replace").decode()}
    return msgspec.json.encode({"type": "error", "error": details})


def error_event(error: HerderError) -> bytes:
    return b"event: error\ndata: %b\n\n" % error_body(error)


def _too_long(message: str) -> str:
    if message.startswith(_TOO_LONG):
        return message
    limit, length = _LIMIT.search(message), _LENGTH.search(message)
    if limit and length and int(tokens := length[2] or length[3]) > int(limit[1]):
        return f"{_TOO_LONG}:{length[1] or ''} {tokens} tokens > {limit[1]} maximum"
    return f"{_TOO_LONG}: {message}"
