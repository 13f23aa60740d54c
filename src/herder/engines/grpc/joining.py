"""The tensors of one or more items of a modality, joined along their leading axis. No bytes are touched."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Protocol

from herder.core.media import Dtype, MediaItem, Modality, Tensor
from herder.wire.shipment import Outgoing
from herder.wire.tensors import BadTensor, Buffer, joined_shape, padded


class Tensors(Protocol):
    @property
    def encoder_input(self) -> Outgoing | None: ...

    @property
    def side_tensors(self) -> dict[str, Outgoing]: ...


def tensors_of(groups: Iterable[Tensors]) -> list[Outgoing]:
    tensors = (each for group in groups for each in (group.encoder_input, *group.side_tensors.values()))
    return [each for each in tensors if each is not None]


def check_placeholders(items: Sequence[MediaItem]) -> None:
    """An engine knows one placeholder token for each modality."""
    tokens: dict[Modality, int] = {}
    for item in items:
        if (first := tokens.setdefault(item.modality, item.placeholder_token)) != item.placeholder_token:
            ids = f"{first} and {item.placeholder_token}"
            raise BadTensor(f"The request's {item.modality} items have conflicting placeholder ids: {ids}")


def encoder_input(items: Sequence[MediaItem], dtype: Dtype) -> Outgoing:
    modality = items[0].modality
    check_placeholders(items)
    if len({(each.encoder_key, each.flat, *sorted(each.side_tensors)) for each in items}) > 1:
        raise BadTensor(f"The request's {modality} items differ in their layout")
    if len({each.encoder_input.shape[2:] for each in items}) > 1:
        # Missing tiles can be padded, but the engine would encode a padded margin as part of the picture.
        raise BadTensor(f"This model takes a request's {modality}s in one tensor, so they must have one size")
    shape = joined_shape([each.encoder_input.shape for each in items])
    return Outgoing(
        dtype=dtype,
        shape=shape,
        parts=lambda: _parts([each.encoder_input.tensor(dtype) for each in items], shape),
        identity=(modality, dtype, *(each.hash for each in items), shape),
        encoder_input=True,
    )


def side_tensors(items: Sequence[MediaItem]) -> dict[str, Outgoing]:
    return {
        name: side_tensor(items, name, [each.side_tensors[name] for each in items])
        for name in items[0].side_tensors
    }


def side_tensor(items: Sequence[MediaItem], name: str, tensors: Sequence[Tensor]) -> Outgoing:
    shape = joined_shape([each.shape for each in tensors])
    return Outgoing(
        dtype=tensors[0].dtype,
        shape=shape,
        parts=partial(_parts, tensors, shape),
        identity=(items[0].modality, name, *(each.hash for each in items), shape),
    )


def _parts(tensors: Sequence[Tensor], shape: tuple[int, ...]) -> list[Buffer]:
    return [padded(each, shape[1:]).data for each in tensors]
