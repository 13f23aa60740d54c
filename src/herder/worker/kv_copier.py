"""Copies keys and values out of the paged cache and into it.

Outside the cache they lie token by token, so workers with different block sizes understand each other.
"""

import torch
from torch import Tensor

from herder.worker.model.attention import KvCache
from herder.worker.scheduler import Span
from herder.worker.sequence import Arrival, Sequence


def as_bytes(tensor: Tensor) -> memoryview:
    return tensor.cpu().flatten().view(torch.uint8).numpy().data


class KvCopier:
    def __init__(self, cache: KvCache, vocab_size: int) -> None:
        self._cache = cache
        self._planes = [plane for layer in cache.layers for plane in layer]
        self._token_shape = torch.Size((len(self._planes), *self._planes[0].shape[1:]))
        self._logits_bytes = vocab_size * torch.float32.itemsize

    def packed_size(self, tokens: int) -> int:
        return self._logits_bytes + tokens * self._token_shape.numel() * self._cache.dtype.itemsize

    def pack(self, logits: Tensor, blocks: list[int], end: int, start: int) -> memoryview:
        """The last position's logits spare the other worker even the prompt's last token.

        Any thread may call it, since steps never write to computed positions of blocks that are held.
        """
        slots = self._slots(blocks, start, end)
        packed = torch.empty(self.packed_size(len(slots)), dtype=torch.uint8)
        arrival = self._view(packed, start)
        arrival.logits.copy_(logits)
        for number, plane in enumerate(self._planes):
            arrival.cache[:, number] = plane[slots]
        return as_bytes(packed)

    def unpack(self, data: memoryview, start: int) -> Arrival:
        return self._view(torch.frombuffer(data, dtype=torch.uint8), start)

    def prepare(self, spans: list[Span]) -> dict[Sequence, Tensor]:
        """Fills blocks before the step's forward pass, and returns the logits that came with them."""
        logits, size = {}, self._cache.block_size
        for source, target in (span.copy for span in spans if span.copy):
            storage = self._cache.storage
            storage[:, :, target * size : (target + 1) * size] = storage[
                :, :, source * size : (source + 1) * size
            ]
        for span in spans:
            if arrival := span.arrival:
                slots = self._slots(span.blocks, arrival.start, span.end)
                cache = arrival.cache.to(self._cache.device)
                for number, plane in enumerate(self._planes):
                    plane[slots] = cache[:, number]
                logits[span.sequence] = arrival.logits.to(self._cache.device)
        return logits

    def _view(self, packed: Tensor, start: int) -> Arrival:
        logits, cache = packed[: self._logits_bytes], packed[self._logits_bytes :]
        return Arrival(
            start, cache.view(self._cache.dtype).view(-1, *self._token_shape), logits.view(torch.float32)
        )

    def _slots(self, blocks: list[int], start: int, end: int) -> Tensor:
        size = self._cache.block_size
        slots = torch.tensor(blocks)[:, None] * size + torch.arange(size)
        return slots.flatten()[start:end].to(self._cache.device)
