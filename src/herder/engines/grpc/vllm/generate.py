"""vLLM's Generate call: the request for a job, and the reader of its stream."""

import json

from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from herder.core.job import Beam, Job, JobEnd, TokenSink
from herder.core.request import Constraint, Sampling
from herder.engines.failures import check_finish
from herder.engines.grpc.packed_ids import add_ids
from herder.engines.grpc.stream import ChunkStream
from herder.engines.grpc.vllm.handoff import add_leg, read_receipt
from herder.engines.logprobs import logprobs_of
from herder.engines.sampling import INT32_MAX, distribution, least_tokens, once_for_each_kind, token_limit
from herder.wire.batches import MODALITY_NUMBERS

DEFAULT_MAX_LOGPROBS = 20


def generate_request(job: Job, rank: int | None = None) -> bytes:
    sampling = job.sampling
    request = pb.GenerateRequest(
        request_id=job.id,
        stream=not sampling.beams,
        data_parallel_rank=rank,
        sampling_params=_params(sampling),
    )
    add_ids(request.tokenized, "input_ids", job.ids)
    params = request.sampling_params
    if sampling.min_tokens:
        params.min_tokens = least_tokens(sampling)
    if (limit := token_limit(sampling)) is not None:
        params.max_tokens = limit
    if sampling.seed is not None:
        params.seed = sampling.seed % INT32_MAX
    if sampling.logit_bias:
        params.logit_bias.update(sampling.logit_bias)
    if job.constraint:
        _constrain(params, job.constraint)
    for link in job.links:
        request.media_refs.items.add(modality=MODALITY_NUMBERS[link.modality], url=link.url)
    add_leg(request, job)
    return request.SerializeToString()


@once_for_each_kind
def _params(sampling: Sampling) -> pb.SamplingParams:
    params = pb.SamplingParams(
        n=1, skip_special_tokens=True, spaces_between_special_tokens=True, **distribution(sampling)
    )
    params.ignore_eos = sampling.ignore_eos
    params.stop_token_ids.extend(sampling.stop_token_ids)
    if sampling.logprobs is not None:
        params.logprobs = _table_size(sampling.logprobs)
    if sampling.prompt_logprobs is not None:
        params.prompt_logprobs = _table_size(sampling.prompt_logprobs)
    return params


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


class GenerateStream(ChunkStream):
    __slots__ = ()

    parse = pb.GenerateResponse.FromString

    def _ending(self, complete: pb.GenerateComplete) -> JobEnd:
        end, leg = super()._ending(complete), self._job.leg
        return (
            JobEnd(end.reason, end.stop_token, read_receipt(complete))
            if leg and leg.role == "prefill"
            else end
        )


class BeamStream(GenerateStream):
    def __init__(self, job: Job, sink: TokenSink) -> None:
        super().__init__(job, sink)
        self._beams: list[Beam] = []

    def _complete(self, complete: pb.GenerateComplete) -> None:
        sampling = self._job.sampling
        check_finish(complete.finish_reason)
        self._start(complete)
        tokens = logprobs_of(complete.output_ids, *self._output_logprobs(complete), sampling.logprobs or 0)
        self._beams.append(Beam(tokens, self._ending(complete)))
        if sampling.beams and len(self._beams) == sampling.beams.results:
            self.end = JobEnd("stop", beams=self._beams)
