"""The images and clips of one prompt."""

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from herder.wire.batches import ReceivedItem

if TYPE_CHECKING:
    from torch import Tensor

Positions = NDArray[np.int64]


@dataclass(frozen=True)
class Piece:
    """A tile, a whole image or a pair of frames: what is encoded alone, and fills one of the `ranges`."""

    item: ReceivedItem
    index: int

    def __len__(self) -> int:
        return self.item.ranges[self.index].length

    @property
    def key(self) -> Hashable:
        """With the length, even a sender that reuses a hash gets embeddings that fit its placeholders."""
        return self.item.hash, self.index, len(self)


@dataclass(frozen=True)
class PromptMedia:
    items: Sequence[ReceivedItem]
    """In prompt order, and checked against the model."""
    positions: Positions | None = None
    """Time, row and column for each token of the prompt, where the model does not simply count them."""
    embeddings: Mapping[int, "Tensor"] = field(default_factory=dict)
    """From an encoder, by the item's offset: [pieces, tokens, levels, hidden size]."""

    @property
    def computable(self) -> bool:
        return bool(self.embeddings) or not any(item.bare for item in self.items)

    def within(self, start: int, end: int) -> Sequence[ReceivedItem]:
        first = bisect_right(self.items, start, key=lambda item: item.span.offset + item.span.length)
        return self.items[first : bisect_left(self.items, end, key=lambda item: item.span.offset)]

    def identities(self, start: int, end: int) -> tuple[tuple[str, int], ...]:
        """Each item's hash and relative offset, which tell these ids from the same with other media."""
        return tuple((item.hash, item.span.offset - start) for item in self.within(start, end))
