"""Embeddings that were computed before, least recently used first."""

from collections import OrderedDict
from collections.abc import Hashable

from torch import Tensor

ENTRY_BYTES = 1024
"""What an entry costs beside its numbers, generously."""


class EmbeddingCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.nbytes = 0
        self._entries: OrderedDict[Hashable, Tensor] = OrderedDict()

    def get(self, key: Hashable) -> Tensor | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: Hashable, embeddings: Tensor) -> None:
        if key in self._entries or _cost(embeddings) > self.capacity:
            return
        # A view would keep the whole of its batch alive.
        self._entries[key] = embeddings.clone()
        self.nbytes += _cost(embeddings)
        while self.nbytes > self.capacity:
            self.nbytes -= _cost(self._entries.popitem(last=False)[1])


def _cost(embeddings: Tensor) -> int:
    return embeddings.nbytes + ENTRY_BYTES
