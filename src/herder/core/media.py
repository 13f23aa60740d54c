"""Images, clips and sounds, as an engine's encoder reads them."""

from collections.abc import Mapping
from typing import Literal, Protocol

from msgspec import Struct, field

Modality = Literal["image", "video", "audio"]
Dtype = Literal["float32", "float16", "bfloat16", "uint8", "uint32", "int64"]


class Tensor(Struct, frozen=True):
    dtype: Dtype
    shape: tuple[int, ...]
    data: bytes | memoryview
    """Little-endian and in C order. A view is flat, of single bytes, and never written to."""


class EncoderInput(Protocol):
    """An item's main tensor. Its dtype is left open, since it depends on the worker that is chosen."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def tensor(self, dtype: Dtype) -> Tensor:
        """`uint8` is the pixels before rescaling and normalizing. It may compute: call it off the loop."""


class Span(Struct, frozen=True):
    offset: int
    length: int


class MediaItem(Struct, frozen=True, kw_only=True):
    """Tensors keep their leading axis: an item's grid is `[1, 3]`, and items are joined along that axis."""

    modality: Modality
    hash: str
    """Hex. It covers the file and every option that changes the tensors."""
    width: int = 0
    height: int = 0
    """Of the source, once upright; 0 for a sound."""
    encoder_input: EncoderInput
    encoder_key: str = "pixel_values"
    """The model's name for that tensor."""
    flat: bool = False
    """Whether its leading axis counts patches or tiles. Otherwise that axis is 1, and the others may differ
    from item to item."""
    side_tensors: Mapping[str, Tensor] = field(default_factory=dict)
    cpu_keys: frozenset[str] = frozenset()
    """The side tensors that the model reads on the CPU."""
    placeholder_token: int
    span: Span
    """Its whole expansion in the prompt, separators included."""
    ranges: tuple[Span, ...]
    """The unbroken runs of `placeholder_token` within that."""


class MediaLink(Struct, frozen=True):
    """An item that the worker preprocesses itself. The prompt holds its anchor, unexpanded."""

    modality: Modality
    url: str
    hash: str
    offset: int


class MediaSupport(Struct, frozen=True, kw_only=True):
    """What media a token engine takes."""

    modalities: frozenset[Modality] = frozenset()
    item_limits: tuple[tuple[Modality, int], ...] = ()
    """For one request. A modality that is not listed has no stated limit."""
    encoder_budget: int | None = None
    """The most placeholder tokens of one item."""
    dtype: Dtype = "float32"
    """Of encoder inputs; `uint8` where the worker normalizes pixels itself."""
    takes_tensors: bool = True
    """Otherwise it preprocesses every item itself."""
    link_schemes: frozenset[str] = frozenset()
    """The URL schemes of the `MediaLink`s that it takes."""
