"""vLLM's sequential handoff: what a worker says of it, what each leg is sent, and prefill's receipt."""

from typing import Any

import msgspec
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from herder.core.errors import WorkerError
from herder.core.handoff import HandoffSupport, KvFacts, Receipt, Role
from herder.core.job import Job
from herder.wire.herder_service import EMBEDDINGS_KEY, WorkerCapabilities

FAMILY = "vllm"
ROLES: dict[str, Role] = {"kv_producer": "prefill", "kv_consumer": "decode"}


def handoff_support(own: WorkerCapabilities) -> HandoffSupport | None:
    if own.role or (own.runtime == FAMILY and own.generates):
        return HandoffSupport(family=own.runtime, serves_alone=own.generates)
    return None


def kv_facts(server: pb.GetServerInfoResponse, own: WorkerCapabilities) -> KvFacts:
    return KvFacts(
        role=own.role or ROLES.get(server.kv_role),
        connector=server.kv_connector or None,
        engine_id=server.kv_engine_id or None,
        pairing_protocol=server.pairing_protocol or None,
    )


def needs_pixels(job: Job) -> bool:
    if not _takes_embeddings(job) and not _takes_kv(job):
        return True
    # vLLM computes a prompt's last token again, which needs the pixels if it is a placeholder.
    last = max((item.ranges[-1].offset + item.ranges[-1].length for item in job.media), default=0)
    return _takes_kv(job) and last == len(job.ids)


def add_leg(request: pb.GenerateRequest, job: Job) -> None:
    if (leg := job.leg) is None:
        return
    params = dict(leg.params or {})
    if _takes_embeddings(job):
        params[EMBEDDINGS_KEY] = job.embeddings
    if params:
        request.kv_transfer_params_json = msgspec.json.encode(params).decode()
    elif leg.rendezvous and leg.rendezvous.port:
        request.kv_transfer_params.remote_host = leg.rendezvous.host
        request.kv_transfer_params.remote_port = leg.rendezvous.port
    if leg.media_identity and _takes_kv(job):
        identity = pb.MediaIdentity.FromString(leg.media_identity)
        request.ClearField("media_refs")
        request.tokenized.input_ids[:] = identity.prompt_token_ids
        request.mm_inputs.CopyFrom(identity.mm_inputs)
        request.extra_mm_inputs.extend(identity.extra_mm_inputs)


def read_receipt(complete: pb.GenerateComplete) -> Receipt:
    try:
        params = msgspec.json.decode(complete.kv_transfer_params_json or "null", type=dict[str, Any] | None)
    except msgspec.DecodeError:
        raise WorkerError("The worker's kv_transfer_params are not a JSON object") from None
    return Receipt(params, complete.media_identity.SerializeToString())


def _takes_kv(job: Job) -> bool:
    """A store's params promise no blocks, so its decode worker must be able to compute the prompt."""
    return bool(job.leg and job.leg.params and job.leg.params.get("do_remote_prefill"))


def _takes_embeddings(job: Job) -> bool:
    return bool(job.embeddings and job.leg and job.leg.role == "prefill")
