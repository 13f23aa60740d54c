"""JSON as clients and workers send it."""

import codecs
import json
import re
from typing import TypeVar

import msgspec

from herder.core.errors import InvalidRequest

T = TypeVar("T")

_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F][0-9a-fA-F]{2}")
_ESCAPE = re.compile(rb"\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(?P<half>\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)


def decode_request(body: bytes, decoder: msgspec.json.Decoder[T]) -> T:
    """Raises `InvalidRequest` unless `body` is a JSON object."""
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        return decoder.decode(body)
    except msgspec.ValidationError as error:
        cause = f"is not a usable JSON object: {error}"
    except RecursionError:
        cause = "is nested too deeply"
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        cause = _diagnose(body) or f"is not valid JSON: {error}"
    raise InvalidRequest(f"The request body {cause}.", code="invalid_json")


def _diagnose(body: bytes) -> str | None:
    """The causes for which the decoder's own message would mislead."""
    if not body.strip():
        return "is empty; send a JSON object"
    try:
        body.decode()
    except UnicodeDecodeError as error:
        return f"is not valid UTF-8 (byte {error.start})"
    without_surrogates, found = _SURROGATE_ESCAPE.subn(rb"\\u0020", body)
    if not found:
        return None
    try:
        msgspec.json.decode(without_surrogates, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return None
    return "holds half of a UTF-16 surrogate pair, as a string cut inside an emoji does"


def decode_reply(data: bytes, decoder: msgspec.json.Decoder[T]) -> T | None:
    """A worker's JSON, or None where it is not of the decoder's type.

    Half of a surrogate pair, which no reply could hold, becomes U+FFFD.
    """
    try:
        return decoder.decode(data)
    except (msgspec.ValidationError, RecursionError):
        return None
    except (msgspec.DecodeError, UnicodeDecodeError):
        pass
    data = _ESCAPE.sub(lambda escape: rb"\ufffd" if escape["half"] else escape[0], data)
    # Workers written in Python may print `-Infinity`, which only `json` reads.
    try:
        reply: T = msgspec.convert(json.loads(data.decode("utf-8-sig", "replace")), decoder.type)
    except (ValueError, msgspec.ValidationError, RecursionError):
        return None
    return reply


def token_count(reported: object) -> int:
    """A worker's figure, or 0 where it gave none that makes sense."""
    return int(reported) if isinstance(reported, (int, float)) and 0 < reported < 2**53 else 0
