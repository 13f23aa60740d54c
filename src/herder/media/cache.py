"""Preprocessed items and their wire tensors, within one budget of bytes."""

import threading
from collections import OrderedDict
from typing import Generic, TypeVar

from herder.core.media import Dtype, EncoderInput, Tensor

T = TypeVar("T")

ENTRY_BYTES = 2048


class MediaCache(Generic[T]):
    """Safe to use from several threads.

    Tensors take only the room that items leave: they are larger, and cheaper to make again.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._items: OrderedDict[str, tuple[T, int]] = OrderedDict()
        self._tensors: OrderedDict[tuple[str, Dtype], Tensor] = OrderedDict()
        self._item_bytes = self._tensor_bytes = 0
        self._lock = threading.Lock()

    @property
    def bytes(self) -> int:
        return self._item_bytes + self._tensor_bytes

    def item(self, key: str) -> T | None:
        with self._lock:
            if key not in self._items:
                return None
            self._items.move_to_end(key)
            return self._items[key][0]

    def add_item(self, key: str, item: T, size: int) -> None:
        size += ENTRY_BYTES
        with self._lock:
            if size <= self._max_bytes and key not in self._items:
                self._items[key] = item, size
                self._item_bytes += size
                self._trim()

    def tensor(self, key: str, dtype: Dtype) -> Tensor | None:
        with self._lock:
            if (tensor := self._tensors.get((key, dtype))) is not None:
                self._tensors.move_to_end((key, dtype))
            return tensor

    def add_tensor(self, key: str, dtype: Dtype, tensor: Tensor) -> None:
        with self._lock:
            if self._item_bytes + _size(tensor) <= self._max_bytes and (key, dtype) not in self._tensors:
                self._tensors[key, dtype] = tensor
                self._tensor_bytes += _size(tensor)
                self._trim()

    def _trim(self) -> None:
        while self.bytes > self._max_bytes:
            if self._tensors:
                self._tensor_bytes -= _size(self._tensors.popitem(last=False)[1])
            else:
                self._item_bytes -= self._items.popitem(last=False)[1][1]


class CachedInput(Generic[T]):
    """An `EncoderInput` that converts once for each dtype, however many requests ask at a time."""

    def __init__(self, source: EncoderInput, key: str, cache: MediaCache[T]) -> None:
        self.shape = source.shape
        self._source = source
        self._key = key
        self._cache = cache
        self._converting = threading.Lock()

    def tensor(self, dtype: Dtype) -> Tensor:
        with self._converting:
            tensor = self._cache.tensor(self._key, dtype)
            if tensor is None:
                tensor = self._source.tensor(dtype)
                self._cache.add_tensor(self._key, dtype, tensor)
            return tensor


def _size(tensor: Tensor) -> int:
    return len(tensor.data) + ENTRY_BYTES
