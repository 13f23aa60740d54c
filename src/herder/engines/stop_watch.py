"""For engines that look at the token limit before the stop tokens, and under `ignore_eos` at none."""

from collections.abc import Sequence

from herder.core.job import Job, JobEnd, Logprob, TokenSink


class StopWatch:
    """A sink that passes nothing on after a stop token."""

    def __init__(self, job: Job, sink: TokenSink) -> None:
        self._sampling = job.sampling
        self._sink = sink
        # Cancelling a prefill leg could break its transfer.
        self._stops = frozenset(() if job.leg and job.leg.role == "prefill" else job.sampling.stop_token_ids)
        self._count = 0
        self.end: JobEnd | None = None

    def prefilled(self, cached_tokens: int, prompt_logprobs: Sequence[Logprob] | None) -> None:
        self._sink.prefilled(cached_tokens, prompt_logprobs)

    def tokens(self, ids: Sequence[int], logprobs: Sequence[Logprob] | None) -> bool:
        if self.end:
            return False
        if not self._stops.isdisjoint(ids):
            for length, token in enumerate(ids, 1):
                if token in self._stops and self._count + length > self._sampling.min_tokens:
                    return self._stop(ids[:length], logprobs and logprobs[:length])
        self._count += len(ids)
        return self._sink.tokens(ids, logprobs)

    def _stop(self, ids: Sequence[int], logprobs: Sequence[Logprob] | None) -> bool:
        if not self._sink.tokens(ids, logprobs):
            return False
        self.end = JobEnd("stop", ids[-1])
        return not self._sampling.ignore_eos
