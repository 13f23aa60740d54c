"""Reads safetensors files a few rows at a time.

The `safetensors` library maps its files, and every page that it has read then counts as the process's memory.
"""

import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import msgspec
import torch
from torch import Tensor

from herder.core.errors import SetupError
from herder.worker.checkpoint import SINGLE_FILE, Checkpoint

DTYPES: Mapping[str, torch.dtype] = MappingProxyType(
    {
        "F64": torch.float64,
        "F32": torch.float32,
        "F16": torch.float16,
        "BF16": torch.bfloat16,
        "F8_E4M3": torch.float8_e4m3fn,
    }
)
MAX_HEADER_BYTES = 100 * 2**20
CHUNK_VALUES = 2**19


class Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


@dataclass(frozen=True)
class Stored:
    """A tensor in a file."""

    name: str
    path: Path
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def __getitem__(self, index: int) -> "Stored":
        """One of a stack."""
        return replace(self, offset=self.offset + index * self._row_bytes, shape=self.shape[1:])

    def read(self) -> Tensor:
        return self._read(self.offset, self.shape)

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        step = max(1, CHUNK_VALUES // math.prod(self.shape[1:]))
        for start in range(0, self.shape[0], step):
            stop = min(start + step, self.shape[0])
            offset = self.offset + start * self._row_bytes
            yield slice(start, stop), self._read(offset, (stop - start, *self.shape[1:]))

    @property
    def _row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def _read(self, offset: int, shape: tuple[int, ...]) -> Tensor:
        data = torch.empty(math.prod(shape) * self.dtype.itemsize, dtype=torch.uint8)
        with self.path.open("rb") as file:
            file.seek(offset)
            if file.readinto(data.numpy().data) < len(data):
                raise SetupError(f"{self.path} ends within {self.name}")
        return data.view(self.dtype).view(shape)


class Shards:
    """Opens a file only when one of its tensors is asked for."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._entries: dict[str, tuple[str, int, Entry]] = {}
        self.opened: set[str] = set()
        self._files = checkpoint.weight_files()
        if self._files is None:
            self._open(SINGLE_FILE)

    def __contains__(self, name: str) -> bool:
        return name in (self._entries if self._files is None else self._files)

    def find(self, name: str, shape: tuple[int, ...] | None = None) -> Stored:
        if self._files and name in self._files and self._files[name] not in self.opened:
            self._open(self._files[name])
        if name not in self._entries:
            raise self.refusal(f"lacks the weight {name}")
        file, start, entry = self._entries[name]
        if entry.dtype not in DTYPES:
            raise self.refusal(f"has {name} as {entry.dtype}; only {', '.join(DTYPES)} are read")
        if shape not in (None, entry.shape):
            raise self.refusal(
                f"has {name} in the shape {list(entry.shape)}, and its config needs {list(shape or ())}"
            )
        first, last = entry.data_offsets
        if last - first != math.prod(entry.shape) * DTYPES[entry.dtype].itemsize:
            raise self.refusal(f"has {last - first} bytes for {name}, which do not fit its shape")
        return Stored(name, self._checkpoint.folder / file, start + first, DTYPES[entry.dtype], entry.shape)

    def refusal(self, fault: str) -> SetupError:
        return SetupError(f"{self._checkpoint.name} {fault}")

    def _open(self, file: str) -> None:
        try:
            start, entries = _read_header(self._checkpoint.folder / file)
        except (OSError, ValueError, msgspec.ValidationError) as error:
            raise SetupError(
                f"Cannot load the weights of {self._checkpoint.name}: {file}: {error}"
            ) from error
        self.opened.add(file)
        for name, entry in entries.items():
            if name in self._entries:
                raise self.refusal(f"has the weight {name} twice, in {self._entries[name][0]} and {file}")
            self._entries[name] = file, start, entry


def _read_header(path: Path) -> tuple[int, dict[str, Entry]]:
    """Where the data starts, and what it holds."""
    with path.open("rb") as file:
        length, size = int.from_bytes(file.read(8), "little"), os.fstat(file.fileno()).st_size
        if length > min(size - 8, MAX_HEADER_BYTES):
            raise ValueError("it is cut short, or is not a safetensors file")
        header = msgspec.convert(json.loads(file.read(length), object_pairs_hook=_unique), dict[str, Any])
    header.pop("__metadata__", None)
    entries = msgspec.convert(header, dict[str, Entry])
    for name, entry in entries.items():
        if not 0 <= entry.data_offsets[0] <= entry.data_offsets[1] <= size - 8 - length:
            raise ValueError(f"it is cut short, and lacks {name}")
    return 8 + length, entries


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"it has {name} twice")
        found[name] = value
    return found
