"""vLLM's batched form, taken apart into items."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby, pairwise
from types import MappingProxyType

from msgspec import Struct
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from herder.core.media import Modality, Span, Tensor
from herder.wire.tensors import BadTensor, rows, to_array

DEFAULT_ENCODER_KEY = "pixel_values"
NO_PIXELS = Tensor("float32", (0,), b"")
MODALITY_NUMBERS: Mapping[Modality, common_pb2.Modality] = MappingProxyType(
    {"image": common_pb2.IMAGE, "video": common_pb2.VIDEO, "audio": common_pb2.AUDIO}
)


class ReceivedItem(Struct, frozen=True, kw_only=True):
    """Tensors keep their leading axis. An item of a stacked batch may be padded with zeros."""

    modality: Modality
    hash: str
    encoder_input: Tensor
    side_tensors: Mapping[str, Tensor]
    placeholder_token: int | None
    span: Span
    """Its whole expansion in the prompt."""
    ranges: tuple[Span, ...]
    """The runs within that which take its embeddings."""

    @property
    def bare(self) -> bool:
        """It came without its pixels, since another worker has encoded them."""
        return self.encoder_input is NO_PIXELS


def batches_of(request: pb.GenerateRequest) -> list[pb.MultimodalInputs]:
    return [*([request.mm_inputs] if request.HasField("mm_inputs") else []), *request.extra_mm_inputs]


def encoder_key(batch: pb.MultimodalInputs) -> str:
    return batch.encoder_input_key or DEFAULT_ENCODER_KEY


def split(
    batch: pb.MultimodalInputs, tensors: Mapping[str, Tensor], ids: Sequence[int], needs_pixels: bool = True
) -> list[ReceivedItem]:
    """`tensors` holds the batch's tensors by name, the main one included."""
    modality = _modality(batch)
    count = len(batch.mm_placeholders)
    if not count or len(batch.mm_hashes) != count or not all(batch.mm_hashes):
        raise BadTensor(f"Each {modality} needs one placeholder range and one hash")
    main = encoder_key(batch)
    divided = count == 1 or main in batch.flat_keys or main in batch.batched_keys
    if (main in tensors and not divided) or (main not in tensors and needs_pixels):
        raise BadTensor(f"The {modality} batch has no {main} for each item")
    parts = {name: _parts(batch, tensors, name, count) for name in tensors}
    if not all(part.data for part in parts.get(main, ())):
        raise BadTensor(f"An item of the {modality} batch has an empty {main}")
    token = batch.im_token_id if batch.HasField("im_token_id") else None
    spans = [Span(each.offset, each.length) for each in batch.mm_placeholders]
    return [
        ReceivedItem(
            modality=modality,
            hash=batch.mm_hashes[index],
            encoder_input=parts[main][index] if main in parts else NO_PIXELS,
            side_tensors={name: each[index] for name, each in parts.items() if name != main},
            placeholder_token=token,
            span=span,
            ranges=_ranges(span, token, ids),
        )
        for index, span in enumerate(spans)
    ]


def in_prompt_order(items: Sequence[ReceivedItem]) -> list[ReceivedItem]:
    ordered = sorted(items, key=lambda item: item.span.offset)
    if any(a.span.offset + a.span.length > b.span.offset for a, b in pairwise(ordered)):
        raise BadTensor("The placeholder ranges of two items overlap")
    return ordered


def _modality(batch: pb.MultimodalInputs) -> Modality:
    for name, number in MODALITY_NUMBERS.items():
        if number == (batch.modality or common_pb2.IMAGE):
            return name
    raise BadTensor(f"A batch has the unknown modality {batch.modality}")


def _parts(batch: pb.MultimodalInputs, tensors: Mapping[str, Tensor], name: str, count: int) -> list[Tensor]:
    tensor = tensors[name]
    if name in batch.batched_keys:
        sizes = [1] * count
    elif name in batch.flat_keys:
        counts = tensors.get(batch.flat_keys[name])
        if counts is None or "float" in counts.dtype:
            raise BadTensor(f"No integer tensor gives each item's rows of {name}")
        sizes = to_array(counts).ravel()[: count + 1].tolist()
    else:
        return [tensor] * count
    if len(sizes) != count or min(sizes) < 0 or tensor.shape[:1] != (sum(sizes),):
        raise BadTensor(f"The tensor {name} of shape {list(tensor.shape)} does not divide into {count} items")
    return [rows(tensor, start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def _ranges(span: Span, token: int | None, ids: Sequence[int]) -> tuple[Span, ...]:
    if not span.length or span.offset + span.length > len(ids):
        raise BadTensor(f"The placeholder range at {span.offset} is empty or runs past the prompt")
    if token is None:
        return (span,)
    ranges, offset = [], span.offset
    for each, run in groupby(ids[span.offset : span.offset + span.length]):
        length = len(list(run))
        if each == token:
            ranges.append(Span(offset, length))
        offset += length
    if not ranges:
        raise BadTensor(f"The placeholder range at {span.offset} holds no placeholder token")
    return tuple(ranges)
