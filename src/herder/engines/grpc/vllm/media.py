"""Media in vLLM's terms: what a worker takes, and items as one batch for each modality."""

import struct
from collections.abc import Iterable, Sequence
from typing import cast

from msgspec import Struct
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from herder.core.media import Dtype, MediaItem, MediaSupport, Modality, Tensor
from herder.engines.grpc import joining
from herder.engines.grpc.framing import field, map_entry, tensor_data
from herder.engines.media_layout import flat_tensors
from herder.wire.batches import DEFAULT_ENCODER_KEY, MODALITY_NUMBERS
from herder.wire.shipment import Outgoing, Payload
from herder.wire.tensors import Buffer

VISION: tuple[Modality, ...] = ("image", "video")
HALF_DTYPES = ("bfloat16", "float16")
POSITION_KEYS = ("image_grid_thw", "video_grid_thw", "second_per_grid_ts", "video_second_per_grid")
"""The tensors from which M-RoPE positions follow."""


def media_support(model: pb.GetModelInfoResponse, server: pb.GetServerInfoResponse) -> MediaSupport:
    if not model.supports_vision:
        return MediaSupport()
    pairs = (entry.partition("=") for entry in server.mm_item_limits.split(","))
    limits = {name.strip(): int(count) for name, _, count in pairs if count.strip().isdecimal()}
    dtype = server.multimodal_encoder_dtype.removeprefix("torch.")
    schemes = server.mm_media_ref_schemes.lower().replace(",", " ").split() if server.mm_processor else ()
    return MediaSupport(
        # vLLM leaves out a modality whose limit is 0.
        modalities=frozenset(each for each in VISION if limits.get(each) or not limits),
        item_limits=tuple((each, limits[each]) for each in VISION if limits.get(each)),
        encoder_budget=server.mm_encoder_budget or None,
        dtype="uint8"
        if server.mm_device_do_normalize
        else cast(Dtype, dtype if dtype in HALF_DTYPES else "float32"),
        link_schemes=frozenset(schemes),
    )


class Batch(Struct, frozen=True):
    layout: pb.MultimodalInputs
    """Everything but the tensors."""
    encoder_input: Outgoing | None
    side_tensors: dict[str, Outgoing]


def batches(items: Sequence[MediaItem], dtype: Dtype | None) -> list[Batch]:
    """Touches no tensor's bytes. Without a `dtype`, it leaves out all that only an encoder reads."""
    groups = ([item for item in items if item.modality == modality] for modality in MODALITY_NUMBERS)
    return [_batch(group, dtype) if dtype else _bare_batch(group) for group in groups if group]


def encode_batches(all_batches: Sequence[Batch], payloads: Iterable[Payload]) -> list[Buffer]:
    """Fields to append to an encoded `GenerateRequest`, with `payloads` in the order of `tensors_of`."""
    remaining = iter(payloads)
    pieces: list[Buffer] = []
    for index, batch in enumerate(all_batches):
        fields: list[Buffer] = [batch.layout.SerializeToString()]
        if batch.encoder_input is not None:
            data = tensor_data(pb.TensorData, batch.encoder_input, next(remaining))
            fields += field(pb.MultimodalInputs.PIXEL_VALUES_FIELD_NUMBER, data)
        for name, tensor in batch.side_tensors.items():
            data = tensor_data(pb.TensorData, tensor, next(remaining))
            fields += map_entry(pb.MultimodalInputs.MODEL_SPECIFIC_TENSORS_FIELD_NUMBER, name, data)
        request = pb.GenerateRequest
        pieces += field(
            request.EXTRA_MM_INPUTS_FIELD_NUMBER if index else request.MM_INPUTS_FIELD_NUMBER, fields
        )
    return pieces


def _batch(items: Sequence[MediaItem], dtype: Dtype) -> Batch:
    first = items[0]
    main = joining.encoder_input(items, dtype)
    layout = _placeholders(items)
    layout.keep_on_cpu_keys.extend(sorted(first.cpu_keys))
    if first.encoder_key != DEFAULT_ENCODER_KEY:
        layout.encoder_input_key = first.encoder_key
    sides = {name: [each.side_tensors[name] for each in items] for name in first.side_tensors}
    rows = [each.encoder_input.shape[0] for each in items]
    for name, counts in flat_tensors(items).items():
        sizes = f"patches_per_{first.modality}" if counts == rows else f"{name}_rows"
        layout.flat_keys[name] = sizes
        if sizes not in sides:
            sides[sizes] = [Tensor("int64", (1,), struct.pack("<q", count)) for count in counts]
            layout.keep_on_cpu_keys.append(sizes)
    layout.batched_keys.extend(name for name in (first.encoder_key, *sides) if name not in layout.flat_keys)
    return Batch(layout, main, {name: joining.side_tensor(items, name, each) for name, each in sides.items()})


def _bare_batch(items: Sequence[MediaItem]) -> Batch:
    first, layout = items[0], _placeholders(items)
    names = [name for name in POSITION_KEYS if name in first.side_tensors]
    layout.batched_keys.extend(names)
    layout.keep_on_cpu_keys.extend(name for name in names if name in first.cpu_keys)
    sides = {
        name: joining.side_tensor(items, name, [each.side_tensors[name] for each in items]) for name in names
    }
    return Batch(layout, None, sides)


def _placeholders(items: Sequence[MediaItem]) -> pb.MultimodalInputs:
    return pb.MultimodalInputs(
        modality=MODALITY_NUMBERS[items[0].modality],
        im_token_id=items[0].placeholder_token,
        mm_placeholders=[
            pb.PlaceholderRange(offset=each.span.offset, length=each.span.length) for each in items
        ],
        mm_hashes=[each.hash for each in items],
    )
