"""The envelope that the Responses API has on a WebSocket."""

import math
from collections.abc import Iterator

import msgspec

from herder.api.fields import Fields, invalid, quoted
from herder.api.openai_errors import error_fields
from herder.api.responses.body import Order, read_body
from herder.api.responses.shapes import unsupported
from herder.core.errors import HerderError

MAX_STREAM_ID_LENGTH = 256


def read_stream_id(event: Fields) -> str | None:
    stream_id = event.optional("stream_id", str)
    if stream_id is not None and not 0 < len(stream_id) <= MAX_STREAM_ID_LENGTH:
        raise invalid("stream_id", f"expected 1 to {MAX_STREAM_ID_LENGTH} characters")
    return stream_id


def read_create(event: Fields) -> Order:
    if (kind := event.required("type", str)) != "response.create":
        raise unsupported("type", f"only 'response.create' events are served here, not {quoted(kind)}")
    generate = event.flag("generate", True)
    order = read_body(event)
    if order.background:
        raise unsupported("background", "a response on a WebSocket ends with it")
    order.generate, order.request.stream = generate, True
    return order


def as_messages(events: bytes, stream_id: str | None) -> Iterator[bytes]:
    """The data of server-sent events that `EventStream` wrote."""
    end = b"}" if stream_id is None else b',"stream_id":%b}' % msgspec.json.encode(stream_id)
    return (line[6:-1] + end for line in events.split(b"\n") if line.startswith(b"data: "))


def error_message(error: HerderError, stream_id: str | None) -> bytes:
    fields = error_fields(error)
    if error.retry_after is not None:
        fields["headers"] = {"retry-after": str(math.ceil(error.retry_after))}
    lane = {} if stream_id is None else {"stream_id": stream_id}
    return msgspec.json.encode({"type": "error", "status": error.status, "error": fields, **lane})
