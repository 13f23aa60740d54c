"""What simulated vLLM says of media, and what it refuses."""

from collections import Counter
from typing import Any

from msgspec import structs
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from herder.core.errors import HerderError
from herder.core.media import MediaSupport, Modality
from herder.sim.script import SimCall, refusal
from herder.wire.batches import NO_PIXELS, ReceivedItem, batches_of, encoder_key
from herder.wire.receiver import TensorReceiver

DEFAULT_ITEM_LIMIT = 999


def _item_limits(support: MediaSupport) -> dict[Modality, int]:
    return dict.fromkeys(sorted(support.modalities), DEFAULT_ITEM_LIMIT) | dict(support.item_limits)


def server_info(support: MediaSupport) -> dict[str, Any]:
    return {
        "mm_device_do_normalize": support.dtype == "uint8",
        "multimodal_encoder_dtype": "bfloat16" if support.dtype == "uint8" else support.dtype,
        "mm_item_limits": ",".join(f"{name}={limit}" for name, limit in _item_limits(support).items()),
        "mm_encoder_budget": support.encoder_budget,
        "mm_processor": "inprocess" if support.link_schemes else "",
        "mm_media_ref_schemes": ",".join(sorted(support.link_schemes)),
    }


async def receive(receiver: TensorReceiver, support: MediaSupport, call: SimCall) -> list[ReceivedItem]:
    """Links are checked and never fetched."""
    request = call.request
    for link in request.media_refs.items:
        if batches_of(request) or link.url.partition(":")[0].lower() not in support.link_schemes:
            raise refusal("This worker does not take such media_refs")
    bare = [batch for batch in batches_of(request) if not batch.HasField("pixel_values")]
    if call.params is None and bare:
        raise refusal("A multimodal payload with no pixel_values needs kv_transfer_params")
    try:
        items = await receiver.receive(_with_stand_ins(request) if bare else request)
    except HerderError as error:
        raise refusal(error.message) from None
    for modality, count in Counter(item.modality for item in items).items():
        if count > (limit := _item_limits(support).get(modality, 0)):
            raise refusal(f"At most {limit} {modality}(s) may be provided in one prompt.")
    unseen = {hash for batch in bare for hash in batch.mm_hashes}
    return [structs.replace(item, encoder_input=NO_PIXELS) if item.hash in unseen else item for item in items]


def _with_stand_ins(request: pb.GenerateRequest) -> pb.GenerateRequest:
    """A byte for each item that came without pixels, so that a decode leg gets the checks of any other."""
    filled = pb.GenerateRequest()
    filled.CopyFrom(request)
    for batch in batches_of(filled):
        if not batch.HasField("pixel_values"):
            count = len(batch.mm_placeholders)
            batch.pixel_values.CopyFrom(pb.TensorData(shape=[count], dtype="uint8", inline=bytes(count)))
            batch.batched_keys.append(encoder_key(batch))
    return filled
