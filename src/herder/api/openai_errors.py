"""Errors in OpenAI's shape, and the message in an upstream's error of any usual shape."""

import re

import msgspec

from herder.api.json_body import decode_reply
from herder.core.errors import HerderError

MAX_MESSAGE_LENGTH = 2000

_ANY = msgspec.json.Decoder()
_HTML_TITLE = re.compile(r"<title>([^<]*)</title>", re.IGNORECASE)


def error_fields(error: HerderError) -> dict[str, object]:
    return {
        "type": "invalid_request_error" if error.status < 500 else "server_error",
        "code": error.code,
        # A message may quote a header or a path, whose undecodable bytes are lone surrogates.
        "message": _encodable(error.message),
        "param": error.param,
    }


def error_body(error: HerderError) -> bytes:
    return msgspec.json.encode({"error": error_fields(error)})


def error_event(error: HerderError) -> bytes:
    return b"data: %b\n\n" % error_body(error)


def error_message(body: bytes) -> str:
    """Falls back on the body's own text, so it is empty only for an empty body."""
    message = _message_in(decode_reply(body, _ANY))
    if not message:
        message = body[: 4 * MAX_MESSAGE_LENGTH].decode("utf-8-sig", "replace")
        if title := _HTML_TITLE.search(message):
            message = title[1]
    return _encodable(message.strip()[:MAX_MESSAGE_LENGTH])


def _message_in(value: object, depth: int = 4) -> str:
    if isinstance(value, str):
        return value
    if depth and isinstance(value, list):
        return "; ".join(filter(None, (_message_in(item, depth - 1) for item in value)))
    if depth and isinstance(value, dict):
        for key in ("message", "error", "detail", "msg", "errors"):
            if message := _message_in(value.get(key), depth - 1):
                place = value.get("loc")  # FastAPI's validation errors.
                return f"{'.'.join(map(str, place))}: {message}" if isinstance(place, list) else message
    return ""


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
