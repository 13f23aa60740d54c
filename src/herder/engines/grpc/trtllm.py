"""TensorRT-LLM's gRPC service."""

import asyncio
import base64
from collections.abc import Sequence

from smg_grpc_proto.generated import trtllm_service_pb2 as pb

from herder.core.capabilities import Capabilities, EngineInfo
from herder.core.errors import WorkerError
from herder.core.job import Job, TokenSink
from herder.core.media import MediaSupport
from herder.engines.grpc.described import DescribedEngine
from herder.engines.grpc.packed_ids import add_ids
from herder.engines.grpc.service import Reader, Send
from herder.engines.grpc.stream import ChunkStream
from herder.engines.labels import labels
from herder.engines.logprobs import Table
from herder.engines.sampling import (
    CONSTRAINTS,
    INT32_MAX,
    basic,
    distribution,
    least_tokens,
    table_size,
    token_limit,
)

CAPABILITIES = Capabilities(
    takes_tokens=True,
    constraints=CONSTRAINTS,
    # The engine scores the token after each position, and the servicer files that under the token at it.
    prompt_logprobs=False,
    lacks=frozenset({"logit_bias"}),
    cache_events=True,
    flushes=False,
    # It does not say whether its model sees. The checkpoint's files do.
    media=MediaSupport(
        modalities=frozenset({"image"}), link_schemes=frozenset({"data"}), takes_tensors=False
    ),
)
GUIDES = {
    "json_schema": pb.GuidedDecodingParams.GUIDE_TYPE_JSON_SCHEMA,
    "regex": pb.GuidedDecodingParams.GUIDE_TYPE_REGEX,
    "grammar": pb.GuidedDecodingParams.GUIDE_TYPE_EBNF_GRAMMAR,
    "structural_tag": pb.GuidedDecodingParams.GUIDE_TYPE_STRUCTURAL_TAG,
}


class _Stream(ChunkStream):
    parse = pb.GenerateResponse.FromString

    def _output_logprobs(self, chunk: pb.GenerateStreamChunk) -> tuple[Sequence[float], Sequence[Table]]:
        tables = [[(top.token_id, top.logprob) for top in each.top_logprobs] for each in chunk.logprobs]
        return [each.logprob for each in chunk.logprobs], tables


class TrtllmGrpc(DescribedEngine):
    messages = pb
    service = "/trtllm.TrtllmService/"

    async def check_health(self) -> None:
        reply = await self._ask("HealthCheck", pb.HealthCheckResponse)
        if reply.status.lower() != "ok":
            raise WorkerError(f"The worker says that it is unhealthy: {reply.status}")

    def _read_info(self, model: pb.GetModelInfoResponse, server: pb.GetServerInfoResponse) -> EngineInfo:
        """Its `vocab_size` is not passed on, since that leaves out the tokenizer's added tokens."""
        return EngineInfo(
            models=(model.model_id,),
            capabilities=CAPABILITIES,
            runtime="trtllm",
            tokenizer=model.model_id,
            context_length=max(model.max_seq_len, 0) or None,
            max_running=max(model.max_batch_size, 0) or None,
            labels=labels(
                model_path=model.model_id,
                max_context_length=model.max_seq_len,
                version=server.version,
                tp_size=server.tensor_parallel_size,
            ),
        )

    def _stream(self, job: Job, sink: TokenSink) -> _Stream:
        return _Stream(job, sink)

    async def _send(self, job: Job, send: Send, read: Reader) -> None:
        await send(await asyncio.to_thread(_request, job) if job.links else _request(job), read)


def _request(job: Job) -> bytes:
    sampling = job.sampling
    request = pb.GenerateRequest(
        request_id=job.id,
        streaming=True,
        max_tokens=token_limit(sampling) or INT32_MAX,
        sampling_config=pb.SamplingConfig(
            **distribution(sampling),
            beam_width=1,
            num_return_sequences=1,
            min_tokens=least_tokens(sampling) or None,
            seed=None if sampling.seed is None else sampling.seed % 2**63,
        ),
        output_config=pb.OutputConfig(logprobs=table_size(sampling), exclude_input_from_output=True),
        stop_token_ids=sampling.stop_token_ids,
        ignore_eos=sampling.ignore_eos,
        include_stop_token_in_output=True,
    )
    add_ids(request.tokenized, "input_token_ids", job.ids)
    if job.constraint:
        constraint = basic(job.constraint)
        request.guided_decoding.guide_type = GUIDES[constraint.kind]
        request.guided_decoding.guide = constraint.value
    for link in job.links:
        request.multimodal_input.image_data.append(base64.b64decode(link.url.partition(",")[2]))
    return request.SerializeToString()
