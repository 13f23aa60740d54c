"""One sequence on the token lane, through as many workers as it takes."""

from collections.abc import Sequence
from typing import cast

from herder.core.capabilities import EngineInfo
from herder.core.errors import HerderError, WorkerError
from herder.core.events import Events, Usage
from herder.core.job import Job, JobEnd, Logprob
from herder.core.prompt import Prompt, pack_ids
from herder.engines.base import Generates
from herder.fleet.lease import Lease
from herder.formats.base import ModelFormat
from herder.pipeline.jobs import generation_objection, job_for
from herder.pipeline.recording import Recording
from herder.pipeline.run import Run
from herder.routing.query import Query


class Choice:
    """Migration happens here, below the reader, which sees one unbroken run of tokens.

    The next worker gets the prompt plus the tokens so far. It would start a grammar anew and count those
    tokens as prompt, so constraints and penalties on output rule that out. Such an answer is started again
    if the caller is not streaming, and fails if it is.
    """

    def __init__(
        self,
        run: Run,
        format: ModelFormat,
        prompt: Prompt,
        query: Query,
        index: int,
        events: Events,
        migrate: bool,
    ) -> None:
        self._run = run
        self._format = format
        self._prompt = prompt
        self._index = index
        self._events = events
        self._sample = index % run.request.n
        self.query = query
        sampling = run.request.sampling
        self._resumable = migrate and not (
            prompt.constraint or sampling.frequency_penalty or sampling.presence_penalty
        )
        self._start()

    def _start(self) -> None:
        request = self._run.request
        self._recording = None if self._resumable or request.stream else Recording()
        self._reader = self._format.reader(
            request, self._prompt, self._index, self._recording or self._events
        )
        self._feed = self._reader.feed
        self._emitted = pack_ids()
        self._cached_tokens: int | None = None

    @property
    def resuming(self) -> bool:
        return bool(self._emitted)

    @property
    def usage(self) -> Usage:
        """Samples of one prompt count it once."""
        usage = Usage(0, self._reader.completion_tokens, 0, self._reader.reasoning_tokens)
        if self._sample == 0 and self._cached_tokens is not None:
            usage.prompt_tokens, usage.cached_tokens = len(self._prompt.ids), self._cached_tokens
        return usage

    def objection(self, info: EngineInfo) -> HerderError | None:
        return generation_objection(self._run.request, self._prompt, info, self._format)

    def recover(self) -> bool:
        if self._recording:
            self._start()
        elif self._emitted:
            query, ids = self.query, self._prompt.ids + self._emitted
            self.query = Query(
                model=query.model,
                call=query.call,
                request=query.request,
                ids=ids,
                prompt_index=query.prompt_index,
                media=query.media,
                links=query.links,
            )
        return self._resumable or not self._emitted

    async def attempt(self, engine: object, lease: Lease) -> None:
        self._lease, self._worker = lease, lease.worker
        job = self._job(lease.worker.info)
        before = len(self._emitted)
        try:
            end = await cast(Generates, engine).generate(job, self, self._run.call)
        except WorkerError:
            end = self._implied_end(job, len(self._emitted) - before)
            if end is None:
                raise
        finally:
            if lease.usage:
                lease.usage.completion_tokens = len(self._emitted) - before
        if end is not None:
            asked_for = end.stop_token is None or end.stop_token in self._run.request.sampling.stop_token_ids
            self._reader.finish(end if asked_for else JobEnd(end.reason))
        elif self._run.request.sampling.max_tokens == 0:
            self._reader.finish(JobEnd("length"))
        if self._recording:
            self._run.answering = True
            self._recording.play(self._events)

    def prefilled(self, cached_tokens: int, prompt_logprobs: Sequence[Logprob] | None) -> None:
        self._lease.usage = Usage(len(self._prompt.ids) + len(self._emitted), 0, cached_tokens)
        self._lease.prefilled(cached_tokens)
        if self._cached_tokens is None:
            self._cached_tokens = cached_tokens
            if not self.query.brief:
                self._run.saw_output()
            self._run.answering |= self._recording is None
            self._reader.begin(cached_tokens, prompt_logprobs)
            if self._run.request.sampling.max_tokens == 0:
                # The caller wants the prompt's logprobs alone, but engines generate at least one token.
                self._feed = lambda ids, logprobs: False

    def tokens(self, ids: Sequence[int], logprobs: Sequence[Logprob] | None) -> bool:
        self._worker.outputs += 1
        self._emitted.extend(ids)
        return self._feed(ids, logprobs)

    def _job(self, info: EngineInfo) -> Job:
        job = job_for(self._run.request, self._prompt, info, self._format)
        job.at_once, sampling = self.query.brief, job.sampling
        if sampling.seed is not None:
            sampling.seed += self._sample
        if self._cached_tokens is not None:
            sampling.prompt_logprobs = None
        if done := len(self._emitted):
            job.ids = self._prompt.ids + self._emitted
            sampling.max_tokens = max((sampling.max_tokens or 0) - done, 1)
            sampling.min_tokens = max(sampling.min_tokens - done, 0)
        return job

    def _implied_end(self, job: Job, generated: int) -> JobEnd | None:
        """A worker can fail between its last token and the message that says that it was the last."""
        if generated > job.sampling.min_tokens and self._emitted[-1] in job.sampling.stop_token_ids:
            return JobEnd("stop", self._emitted[-1])
        return JobEnd("length") if generated and generated == job.sampling.max_tokens else None
