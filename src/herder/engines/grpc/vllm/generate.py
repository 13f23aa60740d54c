"""vLLM's Generate call: the request for a job, and the reader of its stream."""

import json
from collections.abc import Sequence

from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from herder.core.errors import Fault, WorkerError
from herder.core.handoff import Receipt
from herder.core.job import Job, JobEnd, Logprob, TokenSink
from herder.core.request import Constraint
from herder.engines.grpc.packed_ids import add_ids
from herder.engines.grpc.vllm.handoff import add_leg, read_receipt
from herder.wire.batches import MODALITY_NUMBERS

INT32_MAX = 2**31 - 1
SMALLEST_FLOAT = 1e-9
"""Anything smaller could round to the wire's 0, which means "unset"."""
DEFAULT_MAX_LOGPROBS = 20
NO_RECEIPT = Receipt()


def generate_request(job: Job, rank: int | None = None) -> bytes:
    sampling = job.sampling
    request = pb.GenerateRequest(request_id=job.id, stream=True, data_parallel_rank=rank)
    add_ids(request.tokenized, "input_ids", job.ids)
    params = request.sampling_params
    params.n = 1
    params.skip_special_tokens = params.spaces_between_special_tokens = True
    params.temperature = 1.0 if sampling.temperature is None else sampling.temperature
    params.top_p = 1.0 if sampling.top_p is None else max(sampling.top_p, SMALLEST_FLOAT)
    params.top_k = min(max(sampling.top_k or 0, 0), INT32_MAX)
    params.min_p = sampling.min_p or 0.0
    params.repetition_penalty = max(sampling.repetition_penalty or 1.0, SMALLEST_FLOAT)
    params.frequency_penalty = sampling.frequency_penalty
    params.presence_penalty = sampling.presence_penalty
    params.min_tokens = min(sampling.min_tokens, INT32_MAX)
    params.ignore_eos = sampling.ignore_eos
    params.stop_token_ids.extend(sampling.stop_token_ids)
    if sampling.max_tokens is not None:
        params.max_tokens = min(sampling.max_tokens, INT32_MAX)
    if sampling.seed is not None:
        params.seed = sampling.seed % INT32_MAX
    if sampling.logit_bias:
        params.logit_bias.update(sampling.logit_bias)
    if sampling.logprobs is not None:
        params.logprobs = _table_size(sampling.logprobs)
    if sampling.prompt_logprobs is not None:
        params.prompt_logprobs = _table_size(sampling.prompt_logprobs)
    if job.constraint:
        _constrain(params, job.constraint)
    for link in job.links:
        request.media_refs.items.add(modality=MODALITY_NUMBERS[link.modality], url=link.url)
    add_leg(request, job)
    return request.SerializeToString()


def _table_size(alternatives: int) -> int:
    """The table leads with the sampled token however unlikely, which pushes out the last of the best."""
    return alternatives + 1 if 0 < alternatives < DEFAULT_MAX_LOGPROBS else alternatives


def _constrain(params: pb.SamplingParams, constraint: Constraint) -> None:
    if constraint.kind == "json_object":
        params.json_object = True
    elif constraint.kind == "choice":
        params.choice.choices.extend(json.loads(constraint.value))
    else:
        setattr(params, constraint.kind, constraint.value)


def _logprobs(
    ids: Sequence[int], values: Sequence[float | None], tables: Sequence[pb.TopLogProbs], alternatives: int
) -> list[Logprob]:
    if len(values) != len(ids):
        raise WorkerError("The worker did not give a logprob for each token")
    best = [
        tuple(sorted(zip(table.token_ids, table.values, strict=False), key=lambda e: -e[1])[:alternatives])
        for table in tables
    ]
    best += [()] * (len(ids) - len(best))
    return [Logprob(*entry) for entry in zip(ids, values, best, strict=False)]


class GenerateStream:
    """Tokens come from chunks alone: the closing message repeats the last chunk's."""

    __slots__ = ("_alternatives", "_job", "_sink", "_started", "end", "stopped")

    def __init__(self, job: Job, sink: TokenSink) -> None:
        self._job = job
        self._sink = sink
        self._alternatives = job.sampling.logprobs
        self._started = False
        self.end: JobEnd | None = None
        self.stopped = False
        """The sink wanted no more."""

    def read(self, message: bytes) -> bool:
        response = pb.GenerateResponse.FromString(message)
        chunk = response.chunk
        ids = chunk.token_ids[:]
        if not ids:
            if response.HasField("complete"):
                self._complete(response.complete)
            elif not self._started and chunk.HasField("input_logprobs"):
                self._start(chunk)
            return True
        if not self._started:
            self._start(chunk)
        logprobs = None
        if self._alternatives is not None:
            given = chunk.output_logprobs
            logprobs = _logprobs(ids, given.token_logprobs, given.top_logprobs, self._alternatives)
        if self._sink.tokens(ids, logprobs):
            return True
        self.stopped = True
        return False

    def _start(self, message: pb.GenerateStreamChunk | pb.GenerateComplete) -> None:
        logprobs = None
        if (alternatives := self._job.sampling.prompt_logprobs) is not None:
            given = message.input_logprobs
            values = [each.value if each.HasField("value") else None for each in given.token_logprobs]
            logprobs = _logprobs(self._job.ids, values, given.top_logprobs, alternatives)
        self._started = True
        self._sink.prefilled(min(message.cached_tokens, len(self._job.ids)), logprobs)

    def _complete(self, complete: pb.GenerateComplete) -> None:
        reason = complete.finish_reason
        if reason == "abort":
            raise WorkerError("The worker aborted the request", Fault.BUSY, status=503)
        if reason not in ("stop", "length"):
            raise WorkerError(f"The worker ended the request with the reason {reason!r}")
        if not self._started:
            self._start(complete)
        matched = complete.matched_token_id if complete.HasField("matched_token_id") else None
        receipt = read_receipt(complete) if self._job.leg and self._job.leg.role == "prefill" else NO_RECEIPT
        self.end = JobEnd("stop", matched, receipt) if reason == "stop" else JobEnd("length", None, receipt)
