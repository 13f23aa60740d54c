"""What the worker says of itself."""

import json
from datetime import UTC, datetime

import msgspec
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from herder import __version__
from herder.wire.herder_service import WorkerCapabilities
from herder.worker.constraints import CONSTRAINT_KINDS
from herder.worker.engine import Engine
from herder.worker.rpc.media import MAX_ITEMS
from herder.worker.served import ServedModel


def capabilities(model: ServedModel) -> WorkerCapabilities:
    vision, role = model.vision, model.roles.role
    pulls = bool(vision and vision.receiver.supports_rdma_pull)
    if not isinstance(model.engine, Engine):
        if not vision:
            return WorkerCapabilities(generates=False, embeds=True)
        modalities = frozenset(vision.encoder.family.modalities)
        return WorkerCapabilities(generates=False, role=role, encodes=modalities, supports_rdma_pull=pulls)
    return WorkerCapabilities(
        constraints=CONSTRAINT_KINDS if model.grammars else frozenset(),
        prompt_logprobs=True,
        filtered_logprobs=True,
        searches_beams=True,
        cache_events=model.engine.pool.caching,
        block_size=model.engine.pool.block_size,
        supports_rdma_pull=pulls,
        role=None if role == "regular" else role,
        takes_embeddings=bool(vision) and role == "prefill",
    )


def model_info(model: ServedModel) -> pb.GetModelInfoResponse:
    return pb.GetModelInfoResponse(
        model_path=model.checkpoint.name,
        served_model_name=model.name,
        # The folder, not the hub id: it is the very revision that was loaded.
        tokenizer_path=str(model.checkpoint.folder),
        is_generation=isinstance(model.engine, Engine),
        supports_vision=model.vision is not None,
        max_context_length=model.context_length,
        max_req_input_len=model.context_length,
        vocab_size=model.vocab_size,
        model_type=model.config.get("model_type"),
        architectures=model.config.get("architectures"),
        eos_token_ids=sorted(model.eos_token_ids),
        pad_token_id=model.config.get("pad_token_id"),
        bos_token_id=model.config.get("bos_token_id"),
        default_sampling_params_json=json.dumps(model.sampling_defaults) if model.sampling_defaults else "",
    )


def server_info(model: ServedModel, uptime_secs: float) -> pb.GetServerInfoResponse:
    info = pb.GetServerInfoResponse(
        server_type="herder",
        active_requests=len(model.engine.places),
        uptime_seconds=uptime_secs,
        data_parallel_size=1,
        kv_cache_dtype="auto",
        block_size=capabilities(model).block_size,
        model_dtype=model.dtype,
        max_num_seqs=model.settings.max_num_seqs,
        constrained_decoding_start="first_token",
    )
    if vision := model.vision:
        info.shm_namespace_id = vision.receiver.shm_namespace_id
        info.multimodal_encoder_dtype = model.dtype.removeprefix("torch.")
        info.mm_item_limits = ",".join(f"{each}={MAX_ITEMS}" for each in vision.encoder.family.modalities)
    return info


def loads(model: ServedModel) -> pb.GetLoadsResponse:
    return pb.GetLoadsResponse(
        timestamp=datetime.now(UTC).isoformat(),
        version=__version__,
        dp_rank_count=1,
        loads=[pb.SchedulerLoad(**msgspec.structs.asdict(model.engine.load()))],
    )
