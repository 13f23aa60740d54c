"""The images and clips of one prompt."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from herder.wire.batches import ReceivedItem

Positions = NDArray[np.int64]


@dataclass(frozen=True)
class PromptMedia:
    items: Sequence[ReceivedItem]
    """In prompt order, and checked against the model."""
    positions: Positions | None = None
    """Time, row and column for each token of the prompt, where the model does not simply count them."""

    def within(self, start: int, end: int) -> Sequence[ReceivedItem]:
        first = bisect_right(self.items, start, key=lambda item: item.span.offset + item.span.length)
        return self.items[first : bisect_left(self.items, end, key=lambda item: item.span.offset)]

    def identities(self, start: int, end: int) -> tuple[tuple[str, int], ...]:
        """Each item's hash and relative offset, which tell these ids from the same with other media."""
        return tuple((item.hash, item.span.offset - start) for item in self.within(start, end))
