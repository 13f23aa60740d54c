"""Media in TokenSpeed's terms: what a worker takes, and a message for each item."""

from collections.abc import Iterable, Sequence
from typing import cast

from msgspec import Struct
from smg_grpc_proto.generated import tokenspeed_scheduler_pb2 as pb

from herder.core.media import Dtype, MediaItem, MediaSupport, Modality
from herder.engines.grpc import joining
from herder.engines.grpc.framing import field, map_entry, tensor_data
from herder.engines.server_args import ServerArgs
from herder.wire.batches import MODALITY_NUMBERS
from herder.wire.shipment import Outgoing, Payload
from herder.wire.tensors import Buffer

FLOATS = ("bfloat16", "float16", "float32")


def media_support(model: pb.GetModelInfoResponse, args: ServerArgs) -> MediaSupport:
    modalities: set[Modality] = {
        name for name, number in MODALITY_NUMBERS.items() if number in model.supported_modalities
    }
    if not model.supported_modalities and model.supports_vision:
        modalities = {"image"}  # An older servicer, which does not say whether it takes clips too.
    if not modalities:
        return MediaSupport()
    dtype = model.multimodal_encoder_dtype
    return MediaSupport(
        modalities=frozenset(modalities),
        item_limits=args.item_limits,
        dtype=cast(Dtype, dtype) if dtype in FLOATS else "bfloat16",
    )


class Item(Struct, frozen=True):
    source: MediaItem
    encoder_input: Outgoing | None
    side_tensors: dict[str, Outgoing]


def itemized(media: Sequence[MediaItem], dtype: Dtype | None) -> list[Item]:
    """Touches no tensor's bytes. Without a `dtype`, it leaves out what only an encoder reads."""
    joining.check_placeholders(media)
    return [
        Item(each, joining.encoder_input([each], dtype) if dtype else None, joining.side_tensors([each]))
        for each in media
    ]


def encode_items(items: Iterable[Item], payloads: Iterable[Payload]) -> list[Buffer]:
    """An encoded `MultimodalInputs`, with `payloads` in the order of `tensors_of`."""
    remaining = iter(payloads)
    pieces: list[Buffer] = []
    for item in items:
        fields: list[Buffer] = [_placement(item.source).SerializeToString()]
        if item.encoder_input is not None:
            data = tensor_data(pb.TensorData, item.encoder_input, next(remaining))
            fields += field(pb.MultimodalItem.ENCODER_INPUT_FIELD_NUMBER, data)
        for name, tensor in item.side_tensors.items():
            data = tensor_data(pb.TensorData, tensor, next(remaining))
            key = "video_second_per_grid" if name == "second_per_grid_ts" else name
            fields += map_entry(pb.MultimodalItem.MODEL_SPECIFIC_TENSORS_FIELD_NUMBER, key, data)
        pieces += field(pb.MultimodalInputs.ITEMS_FIELD_NUMBER, fields)
    return pieces


def _placement(item: MediaItem) -> pb.MultimodalItem:
    return pb.MultimodalItem(
        modality=MODALITY_NUMBERS[item.modality],
        content_hash=bytes.fromhex(item.hash),
        placeholders=[pb.PlaceholderRange(offset=run.offset, length=run.length) for run in item.ranges],
        placeholder_token_id=item.placeholder_token,
    )
