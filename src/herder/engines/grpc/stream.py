"""Reads a Generate call whose chunks hold the tokens, and whose closing message says why they ended."""

from collections.abc import Sequence
from typing import Any, ClassVar

from herder.core.job import Job, JobEnd, TokenSink
from herder.engines.failures import check_finish
from herder.engines.logprobs import Table, logprobs_of


class ChunkStream:
    """Tokens come from chunks alone: the closing message repeats some of them, or all, or none.

    The engines' messages differ in their numbers, but mostly not in their names.
    """

    __slots__ = ("_alternatives", "_job", "_sink", "_started", "end", "stopped")

    parse: ClassVar[Any]
    """Makes a `GenerateResponse` of bytes."""
    matched_field: ClassVar[str] = "matched_token_id"

    def __init__(self, job: Job, sink: TokenSink) -> None:
        self._job = job
        self._sink = sink
        self._alternatives = None if job.leg and job.leg.role == "prefill" else job.sampling.logprobs
        self._started = False
        self.end: JobEnd | None = None
        self.stopped = False
        """The sink wanted no more."""

    def read(self, message: bytes) -> bool:
        response = self.parse(message)
        chunk = response.chunk
        ids = chunk.token_ids[:]
        if not ids:
            if response.HasField("complete"):
                self._complete(response.complete)
            elif self._job.sampling.prompt_logprobs is not None and chunk.HasField("input_logprobs"):
                self._start(chunk)
            return True
        if not self._started:
            self._start(chunk)
        logprobs = None
        if self._alternatives is not None:
            logprobs = logprobs_of(ids, *self._output_logprobs(chunk), self._alternatives)
        if self._sink.tokens(ids, logprobs):
            return True
        self._halt()
        return False

    def _output_logprobs(self, chunk: Any) -> tuple[Sequence[float], Sequence[Table]]:
        given = chunk.output_logprobs
        return given.token_logprobs, _tables(given)

    def _halt(self) -> None:
        self.stopped = True

    def _start(self, message: Any) -> None:
        if self._started:
            return
        job, logprobs = self._job, None
        if (alternatives := job.sampling.prompt_logprobs) is not None:
            given = message.input_logprobs
            values = [each.value if each.HasField("value") else None for each in given.token_logprobs]
            logprobs = logprobs_of(job.ids, values, _tables(given), alternatives)
        self._started = True
        self._sink.prefilled(min(message.cached_tokens, len(job.ids)), logprobs)

    def _complete(self, complete: Any) -> None:
        check_finish(complete.finish_reason)
        self._start(complete)
        self.end = self._ending(complete)

    def _ending(self, complete: Any) -> JobEnd:
        if complete.finish_reason == "length":
            return JobEnd("length")
        matched = complete.HasField(self.matched_field)
        return JobEnd("stop", getattr(complete, self.matched_field) if matched else None)


def _tables(logprobs: Any) -> list[Table]:
    return [zip(table.token_ids, table.values, strict=False) for table in logprobs.top_logprobs]
