"""What every model family offers. `registry.load_family` finds the one for a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct, field

from herder.core.errors import Unsupported
from herder.core.media import EncoderInput, Modality, Tensor
from herder.media.families.options import Options, apply_overrides

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from PIL.Image import Image

Encode = Callable[[str], Sequence[int]]
"""Text to ids: special tokens are recognized, and no BOS or EOS is added."""


class Anchor(Struct, frozen=True):
    """How a prompt marks an item of one modality."""

    text: str
    """What an item's expansion replaces in the rendered prompt: one or more special tokens."""
    placeholder: str
    """The one token whose positions receive the item's embeddings."""
    inline: str
    """What stands for an item in a message's text, for templates that take only strings. It holds `text`."""


class Expansion(Struct, frozen=True):
    """`lead`, `body` and `trail` together replace the anchor.

    `lead` and `trail` are plain text that merges with its neighbours, so they are tokenized with the prompt.
    `body` starts and ends with special tokens, so its ids can be spliced in; it is the item's span.
    """

    body: tuple[tuple[str, int], ...]
    """Texts, each tokenized alone, and how many times each is repeated."""
    lead: str = ""
    trail: str = ""

    def token_ids(self, encode: Encode) -> list[int]:
        """Of `body`."""
        encoded = {text: list(encode(text)) for text in {text for text, _ in self.body}}
        ids: list[int] = []
        for text, times in self.body:
            ids += encoded[text] * times
        return ids


class SizedEncoderInput(EncoderInput, Protocol):
    @property
    def nbytes(self) -> int: ...


class Features(Struct, frozen=True, kw_only=True):
    """One preprocessed item. It can be pickled; the fields that `MediaItem` also has mean the same."""

    encoder_input: SizedEncoderInput
    expansion: Expansion
    encoder_key: str = "pixel_values"
    flat: bool = False
    side_tensors: Mapping[str, Tensor] = field(default_factory=dict)
    """The leading axis of each is 1, except that of `pixel_attention_mask`, which counts tiles."""
    cpu_keys: frozenset[str] = frozenset()

    @property
    def nbytes(self) -> int:
        return self.encoder_input.nbytes + sum(len(side.data) for side in self.side_tensors.values())


class Clip(Struct, frozen=True, kw_only=True):
    width: int
    height: int
    """Once upright."""
    duration: float
    times: Sequence[float]
    """When each visible frame is shown: ascending seconds, the first being 0."""


class Sampling(Struct, frozen=True, kw_only=True):
    """The one decision from which a clip's frames, timestamps and placeholders all come."""

    indices: tuple[int, ...]
    """Into `Clip.times`, strictly ascending."""
    repeats: tuple[int, ...]
    """How often each of those frames is used: one that stays on screen may be sampled again."""
    times: tuple[float, ...]
    """One for each use."""
    fps: float
    """Of the sampled frames."""
    width: int
    height: int
    """What each frame is resized to."""


class Family:
    """Immutable, picklable and free of I/O. Bad input raises `InvalidRequest`.

    `image`, `video` and `audio` compute: call them off the loop.
    """

    name: str
    anchors: Mapping[Modality, Anchor]
    reserved: tuple[str, ...]
    """The special tokens that a user's text must never turn into."""
    defaults: Mapping[Modality, Options]
    """The checkpoint's settings. A request may override those that are not None."""
    sample_rate = 16_000

    @property
    def modalities(self) -> frozenset[Modality]:
        return frozenset(self.anchors)

    def options(self, modality: Modality, *overrides: Mapping[str, object]) -> Options:
        """Later overrides win: pass the request's `mm_processor_kwargs`, then the part's own.

        A key that only another of the family's modalities has, such as `fps` for an image, is passed over.
        """
        if modality not in self.anchors:
            raise self._refusal(modality)
        return apply_overrides(self.defaults, modality, overrides)

    def image(self, image: Image, options: Options) -> Features:
        """`image` is upright and RGB."""
        raise self._refusal("image")

    def sample(self, clip: Clip, options: Options) -> Sampling:
        raise self._refusal("video")

    def video(self, frames: Iterable[Image], sampling: Sampling, options: Options) -> Features:
        """`frames` yields an upright RGB image for each of `sampling.indices`, and none is kept."""
        raise self._refusal("video")

    def audio(self, samples: NDArray[np.float32], options: Options) -> Features:
        """`samples` is mono, at `sample_rate`."""
        raise self._refusal("audio")

    def _refusal(self, modality: Modality) -> Unsupported:
        return Unsupported(f"{self.name} models take no {modality} input")
