"""OpenAI's audio transcriptions, which are only relayed."""

from typing import Any

import msgspec

from herder.api.base import Relayable, StreamWatch
from herder.api.fields import Fields, Leftovers, invalid
from herder.api.json_body import decode_reply
from herder.api.multipart import Form
from herder.api.openai_errors import error_body
from herder.api.openai_relay import audio_usage_of
from herder.api.watch import DoneWatch
from herder.core.errors import HerderError
from herder.core.events import Usage
from herder.core.request import Request

_OBJECT = msgspec.json.Decoder(dict[str, Any])
_TRUE, _FALSE = ("true", "1"), ("false", "0", "")


def read_transcription(form: Form) -> Request:
    fields = Fields({name: form.text(name) for name in ("model", "stream")}, "", Leftovers())
    if (size := form.size("file")) is None:
        raise fields.missing("file")
    if not size:
        raise invalid("file", "expected audio, but the file is empty")
    stream = fields.word("stream", _TRUE + _FALSE) in _TRUE
    return Request(model=fields.model(), stream=stream, prompts=[form.text("prompt") or ""])


class TranscriptWatch(DoneWatch):
    """Reads OpenAI's `transcript.text.*` events, and the chat-like chunks that engines send instead."""

    def __init__(self) -> None:
        super().__init__(1)
        self._gives_reasons = True
        self._deltas = 0
        self._reported: Usage | None = None
        self._whole = False

    def usage(self) -> Usage:
        return self._reported or Usage(completion_tokens=self._deltas)

    def missing_end(self) -> bytes:
        """Each piece of a long recording has a finish reason of its own, so one does not end the stream."""
        return super().missing_end() if self._whole else b""

    def _read(self, event: bytes, data: bytes) -> None:
        fields = decode_reply(data, _OBJECT) or {}
        if fields.get("error"):
            self._fail()
        if fields.get("usage"):
            self._reported = audio_usage_of(fields["usage"])
        if fields.get("type") == "transcript.text.done":
            self._whole = True
            self._end_choice(0, "stop")
        elif fields.get("type") == "transcript.text.delta":
            self._deltas += 1
        elif isinstance(choices := fields.get("choices"), list) and choices:
            self._deltas += 1
            self._ended.clear()
            if isinstance(choices[0], dict) and (reason := choices[0].get("finish_reason")):
                self._end_choice(0, reason)


class Transcriptions(Relayable):
    name = "transcriptions"
    path = "/v1/audio/transcriptions"
    id_prefix = "trsc-"
    depends_on_model = True

    def error_body(self, error: HerderError) -> bytes:
        return error_body(error)

    def watch(self, request: Request) -> StreamWatch:
        return TranscriptWatch()

    def read_usage(self, body: bytes, n: int = 1) -> Usage:
        return audio_usage_of((decode_reply(body, _OBJECT) or {}).get("usage"))
