"""A beam search on the token lane: one job that gives all the choices of a prompt, at its end."""

from collections.abc import Sequence
from typing import cast

from herder.core.capabilities import EngineInfo
from herder.core.errors import HerderError, Unsupported, WorkerError
from herder.core.events import Events, Usage
from herder.core.job import Logprob
from herder.core.prompt import Prompt
from herder.core.request import Request
from herder.engines.base import Generates
from herder.fleet.lease import Lease
from herder.formats.base import ModelFormat
from herder.pipeline.jobs import generation_objection, job_for
from herder.pipeline.run import Run
from herder.routing.query import Query


class Search:
    resuming = False

    def __init__(self, run: Run, format: ModelFormat, prompt: Prompt, query: Query, events: Events) -> None:
        self._run = run
        self._format = format
        self._prompt = prompt
        self._events = events
        self.query = query
        self.usage = Usage()

    def objection(self, info: EngineInfo) -> HerderError | None:
        request = self._run.request
        if not info.capabilities.searches_beams:
            message = f"The workers of this model ({info.runtime}) cannot honour use_beam_search"
            return Unsupported(message, param="use_beam_search")
        if clash := _clash(request, self._prompt):
            return Unsupported(f"Beam search cannot be combined with {clash}", param="use_beam_search")
        return generation_objection(request, self._prompt, info, self._format)

    def recover(self) -> bool:
        return True

    async def attempt(self, engine: object, lease: Lease) -> None:
        run, self._lease = self._run, lease
        job = job_for(run.request, self._prompt, lease.worker.info, self._format)
        job.sampling.logprobs = job.sampling.logprobs or 0  # They add up to each choice's score.
        end = await cast(Generates, engine).generate(job, self, run.call)
        if end is None or len(end.beams) != run.request.n:
            raise WorkerError("The worker did not return the beams")
        lease.worker.outputs += 1
        run.saw_output()
        run.answering = True
        self.usage = lease.usage = Usage(len(job.ids), 0, self._cached_tokens)
        for rank, beam in enumerate(end.beams):
            choice = self.query.prompt_index * run.request.n + rank
            reader = self._format.reader(run.request, self._prompt, choice, self._events)
            reader.begin(self._cached_tokens, self._prompt_logprobs)
            if reader.feed([each.id for each in beam.tokens], beam.tokens):
                reader.finish(beam.end)
            self.usage.add(Usage(0, reader.completion_tokens, 0, reader.reasoning_tokens))

    def prefilled(self, cached_tokens: int, prompt_logprobs: Sequence[Logprob] | None) -> None:
        self._cached_tokens, self._prompt_logprobs = cached_tokens, prompt_logprobs
        self._lease.prefilled(cached_tokens)

    def tokens(self, ids: Sequence[int], logprobs: Sequence[Logprob] | None) -> bool:
        raise WorkerError("The worker streamed tokens in a beam search")


def _clash(request: Request, prompt: Prompt) -> str | None:
    """A search draws nothing, and cannot see text."""
    sampling = request.sampling
    used = {
        "a temperature other than 0 or 1": sampling.temperature not in (None, 0, 1),
        "top_p": sampling.top_p not in (None, 1),
        "top_k": sampling.top_k,
        "min_p": sampling.min_p,
        "stop": request.decoding.stop,
        "structured output or a forced tool call": prompt.constraint,
        "logprobs_mode": sampling.logprobs_mode == "filtered",
        "max_tokens=0": sampling.max_tokens == 0,
    }
    return next((name for name, value in used.items() if value), None)
