"""Reads the reply to a job that was sent over HTTP, to a worker whose partner takes only token ids."""

from collections.abc import Mapping

import msgspec

from herder.api.sse import MAX_EVENT_BYTES, EventSplitter, split_events
from herder.core.errors import WorkerError
from herder.core.handoff import Receipt
from herder.core.job import Job, JobEnd, TokenSink
from herder.engines.failures import check_finish, http_refusal
from herder.engines.http.flavours import Flavour, Json


class Stopped(Exception):
    """The sink wanted no more."""


class JobReply:
    def __init__(self, flavour: Flavour, job: Job, sink: TokenSink) -> None:
        self._flavour = flavour
        self._job = job
        self._sink = sink
        self._splitter = EventSplitter()
        self._whole = bytearray()
        self._seen = 0
        self._started = False
        self.streams = not (job.leg and job.leg.role == "prefill")
        """vLLM gives its receipt only in a whole reply."""
        self.end: JobEnd | None = None

    def head(self, status: int, headers: Mapping[bytes, bytes]) -> None:
        self._status = status

    def body(self, data: bytes) -> None:
        if self.streams and self._status == 200:
            for _, _, event in split_events(self._splitter.feed(data)):
                if event and event != b"[DONE]":
                    self._read(event)
        elif len(self._whole) < MAX_EVENT_BYTES:
            self._whole += data

    def finish(self) -> JobEnd:
        if self._status != 200:
            raise http_refusal(self._status, bytes(self._whole))
        if not self.streams:
            self._read(bytes(self._whole))
        if self.end is None:
            raise WorkerError("The worker ended its reply without a finish reason")
        return self.end

    def _read(self, data: bytes) -> None:
        job = self._job
        try:
            event = msgspec.json.decode(data, type=Json)
            if event.get("error"):
                raise http_refusal(None, data)
            step = self._flavour.read_step(event, job, self._seen)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise WorkerError("The worker failed: it sent a malformed message") from None
        if step.reason:
            check_finish(step.reason)
        if not self._started and (step.ids or step.reason):
            if job.sampling.prompt_logprobs is not None and step.prompt_logprobs is None:
                raise WorkerError("The worker did not give the prompt's logprobs")
            self._started = True
            # A stream may tell only at its end. Decode is then taken to have got what it was promised.
            unsaid = len(job.ids) if job.leg and job.leg.role == "decode" else 0
            cached = unsaid if step.cached_tokens is None else min(step.cached_tokens, len(job.ids))
            self._sink.prefilled(cached, step.prompt_logprobs)
        self._seen += len(step.ids)
        if step.ids and not self._sink.tokens(step.ids, step.logprobs):
            raise Stopped
        if step.reason:
            token = step.stop_token if isinstance(step.stop_token, int) else None
            self.end = JobEnd("length" if step.reason == "length" else "stop", token, Receipt(step.params))
