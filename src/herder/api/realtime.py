"""What the gateway reads of a Realtime session, whose events it relays."""

from typing import Any

import msgspec
from msgspec import Struct

from herder.api.json_body import decode_reply
from herder.api.openai_errors import error_fields
from herder.api.openai_relay import audio_usage_of
from herder.api.patch import patch_body, top_level
from herder.core.errors import HerderError, InvalidRequest
from herder.core.events import Usage

NAME = "realtime"
PATH = "/v1/realtime"
PROTOCOL = "realtime"

_ANSWER_STARTS = ("response.created", "transcription.delta")
_ANSWER_ENDS = ("response.done", "transcription.done")
_MAX_UPDATE_BYTES = 2**20


class _Response(Struct):
    usage: Any = None


class _Event(Struct):
    type: str = ""
    usage: Any = None
    response: _Response | None = None


_EVENT = msgspec.json.Decoder(_Event)


class SessionWatch:
    def __init__(self, usage: Usage) -> None:
        """`usage` grows with each report of the worker's."""
        self._usage = usage
        self.answering = False

    def scan(self, message: bytes) -> None:
        event = decode_reply(message, _EVENT) or _Event()
        if event.type in _ANSWER_STARTS:
            self.answering = True
        elif event.type in _ANSWER_ENDS:
            self.answering = False
        if event.type.endswith((".done", ".completed")):
            self._usage.add(audio_usage_of((event.response or event).usage))


def with_model(message: bytes, asked: str | None, own: str) -> bytes:
    """A `session.update` that repeats the client's name for the model gets the worker's."""
    if asked == own or len(message) > _MAX_UPDATE_BYTES or b'"session.update"' not in message:
        return message
    try:
        return _renamed(message, msgspec.json.encode(asked), own)
    except InvalidRequest:
        return message  # The worker says what is wrong with it.


def _renamed(event: bytes, asked: bytes, own: str) -> bytes:
    fields = top_level(event)
    changes: dict[str, object] = {"model": own} if bytes(fields.get("model", b"")) == asked else {}
    session = bytes(fields.get("session", b""))
    if session.startswith(b"{") and bytes(top_level(session).get("model", b"")) == asked:
        changes["session"] = msgspec.Raw(patch_body(session, {"model": own}))
    return patch_body(event, changes) if changes else event


def error_event(error: HerderError, event_id: str) -> bytes:
    return msgspec.json.encode({"type": "error", "event_id": event_id, "error": error_fields(error)})
