"""vLLM's Generate call: the request for a job, and the reader of its stream."""

import json
from functools import lru_cache

from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from herder.core.job import Beam, Job, JobEnd, TokenSink
from herder.core.request import Constraint, Sampling
from herder.engines.failures import check_finish
from herder.engines.grpc.framing import field_head
from herder.engines.grpc.packed_ids import ids_field
from herder.engines.grpc.stream import ChunkStream
from herder.engines.grpc.vllm.handoff import add_leg, read_receipt
from herder.engines.logprobs import logprobs_of
from herder.engines.sampling import INT32_MAX, distribution, least_tokens, once_for_each_kind, token_limit
from herder.wire.batches import MODALITY_NUMBERS

DEFAULT_MAX_LOGPROBS = 20
REQUEST_ID = pb.GenerateRequest.REQUEST_ID_FIELD_NUMBER
TOKENIZED = pb.GenerateRequest.TOKENIZED_FIELD_NUMBER
INPUT_IDS = pb.TokenizedInput.INPUT_IDS_FIELD_NUMBER


def comes_at_once(job: Job) -> bool:
    sampling = job.sampling
    return job.at_once and not job.leg and sampling.logprobs is None and sampling.prompt_logprobs is None


def generate_request(job: Job, rank: int | None = None) -> bytes:
    """Messages that follow each other are read as one, so the parts that requests share are encoded once."""
    sampling, id = job.sampling, job.id.encode()
    stream = not (sampling.beams or comes_at_once(job))
    shared = _params(sampling) + _limits(sampling.min_tokens, sampling.max_tokens, rank, stream)
    start = shared + field_head(REQUEST_ID, len(id)) + id
    if job.constraint or job.links or job.leg or sampling.logit_bias or sampling.seed is not None:
        rest = _particulars(job)
        start += rest.SerializeToString()
        if rest.HasField("tokenized"):
            return start
    ids = ids_field(INPUT_IDS, job.ids)
    return start + field_head(TOKENIZED, len(ids)) + ids


def _particulars(job: Job) -> pb.GenerateRequest:
    request, sampling = pb.GenerateRequest(), job.sampling
    params = request.sampling_params
    if sampling.seed is not None:
        params.seed = sampling.seed % INT32_MAX
    if sampling.logit_bias:
        params.logit_bias.update(sampling.logit_bias)
    if job.constraint:
        _constrain(params, job.constraint)
    for link in job.links:
        request.media_refs.items.add(modality=MODALITY_NUMBERS[link.modality], url=link.url)
    add_leg(request, job)
    return request


@lru_cache(maxsize=256)
def _limits(min_tokens: int, max_tokens: int | None, rank: int | None, stream: bool) -> bytes:
    sampling = Sampling(min_tokens=min_tokens, max_tokens=max_tokens)
    params = pb.SamplingParams(min_tokens=least_tokens(sampling), max_tokens=token_limit(sampling))
    return bytes(
        pb.GenerateRequest(stream=stream, data_parallel_rank=rank, sampling_params=params).SerializeToString()
    )


@once_for_each_kind
def _params(sampling: Sampling) -> bytes:
    params = pb.SamplingParams(
        n=1, skip_special_tokens=True, spaces_between_special_tokens=True, **distribution(sampling)
    )
    params.ignore_eos = sampling.ignore_eos
    params.stop_token_ids.extend(sampling.stop_token_ids)
    if sampling.logprobs is not None:
        params.logprobs = _table_size(sampling.logprobs)
    if sampling.prompt_logprobs is not None:
        params.prompt_logprobs = _table_size(sampling.prompt_logprobs)
    return bytes(pb.GenerateRequest(sampling_params=params).SerializeToString())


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


class WholeStream(GenerateStream):
    """The closing message is the only one, and holds every token."""

    __slots__ = ()

    def read(self, message: bytes) -> bool:
        response = self.parse(message)
        if not response.HasField("complete"):
            return True
        complete = response.complete
        self._complete(complete)
        if (ids := complete.output_ids[:]) and not self._sink.tokens(ids, None):
            self.end, self.stopped = None, True
        return not self.stopped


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
