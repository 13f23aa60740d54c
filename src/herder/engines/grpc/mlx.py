"""MLX's gRPC service."""

from smg_grpc_proto.generated import mlx_engine_pb2 as pb

from herder.core.capabilities import Capabilities, EngineInfo
from herder.core.job import Job, TokenSink
from herder.engines.grpc.described import DescribedEngine
from herder.engines.grpc.packed_ids import add_ids
from herder.engines.grpc.service import Reader, Send
from herder.engines.grpc.stream import ChunkStream
from herder.engines.labels import labels
from herder.engines.sampling import INT32_MAX, distribution, table_size, token_limit

CAPABILITIES = Capabilities(takes_tokens=True, lacks=frozenset({"min_tokens"}), flushes=False)


class _Stream(ChunkStream):
    parse = pb.GenerateResponse.FromString
    matched_field = "matched_stop_token_id"


class MlxGrpc(DescribedEngine):
    messages = pb
    service = "/mlx.grpc.engine.MlxEngine/"

    def _read_info(self, model: pb.GetModelInfoResponse, server: pb.GetServerInfoResponse) -> EngineInfo:
        return EngineInfo(
            models=(model.served_model_name or model.model_path,),
            capabilities=CAPABILITIES,
            runtime="mlx",
            tokenizer=model.model_path,
            context_length=model.max_context_length or None,
            vocab_size=model.vocab_size or None,
            labels=labels(
                model_path=model.model_path,
                served_model_name=model.served_model_name,
                model_type=model.model_type,
                max_context_length=model.max_context_length,
            ),
        )

    def _stream(self, job: Job, sink: TokenSink) -> _Stream:
        return _Stream(job, sink)

    async def _send(self, job: Job, send: Send, read: Reader) -> None:
        await send(_request(job), read)

    def _abort_request(self, job_id: str) -> pb.AbortRequest:
        return pb.AbortRequest(request_ids=[job_id])


def _request(job: Job) -> bytes:
    sampling = job.sampling
    params = pb.SamplingParams(
        **distribution(sampling),
        max_tokens=token_limit(sampling),
        stop_token_ids=sampling.stop_token_ids,
        ignore_eos=sampling.ignore_eos,
        logit_bias=sampling.logit_bias,
        logprobs=table_size(sampling),
        seed=None if sampling.seed is None else sampling.seed % INT32_MAX,
    )
    request = pb.GenerateRequest(request_id=job.id, sampling_params=params, stream=True)
    add_ids(request.tokenized, "input_ids", job.ids)
    return request.SerializeToString()
