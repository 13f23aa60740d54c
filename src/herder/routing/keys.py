"""Block keys: one number for each whole block, which stands for every token up to the block's end."""

from array import array
from functools import cache, lru_cache
from operator import mul
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from herder.core.prompt import TokenIds

Keys: TypeAlias = "array[int]"
Words = NDArray[np.uint64]

ROOT = 0x243F6A8885A308D3
"""The key before a prompt's first block."""
_STEP = 0x9E3779B97F4A7C15
_STEP_BACK = pow(_STEP, -1, 2**64)
_CHUNK = 2048
FEW_IDS = 192
"""Up to this many, calling NumPy costs more than the loop."""


def block_keys(ids: TokenIds, block_size: int, parent: int = ROOT) -> Keys:
    """key[i] = key[i - 1] * STEP + hash(block i), mod 2**64.

    Dividing block i's hash by STEP**i turns that recurrence into a running sum, which needs no Python loop.
    """
    keys, count = array("Q"), len(ids) // block_size
    if count * block_size <= FEW_IDS:
        weights = _plain_weights(block_size)
        for start in range(0, count * block_size, block_size):
            parent = (parent * _STEP + sum(map(mul, ids[start : start + block_size], weights))) % 2**64
            keys.append(parent)
        return keys
    forward, back = _powers()
    while (done := len(keys)) < count:
        terms = _block_hashes(ids, block_size, done, size := min(count - done, _CHUNK))
        terms[0] = (parent * _STEP + terms.item(0)) % 2**64
        terms *= back[:size]
        terms = np.add.accumulate(terms)
        terms *= forward[:size]
        keys.frombytes(terms.tobytes())
        parent = keys[-1]
    return keys


def places_of_block(ids: TokenIds, block_size: int, keys: Keys) -> list[int]:
    """Where, after their first block, the prompt behind `keys` has the block that `ids` start with."""
    chain = np.frombuffer(keys, np.uint64)
    hashes = chain[1:] - chain[:-1] * np.uint64(_STEP)
    places: list[int] = (np.flatnonzero(hashes == _block_hashes(ids, block_size, 0, 1)) + 1).tolist()
    return places


def _block_hashes(ids: TokenIds, block_size: int, first: int, count: int) -> Words:
    blocks: NDArray[np.uint32] = np.ndarray((count, block_size), np.uint32, ids, first * block_size * 4)
    hashes: Words = np.vecdot(blocks, _weights(block_size))
    return hashes


@lru_cache(maxsize=16)
def _weights(block_size: int) -> Words:
    return np.array(_plain_weights(block_size), np.uint64)


@lru_cache(maxsize=16)
def _plain_weights(block_size: int) -> list[int]:
    return [xxh3_64_intdigest(b"", place) | 1 for place in range(block_size)]


@cache
def _powers() -> tuple[Words, Words]:
    factors = np.empty((2, _CHUNK), np.uint64)
    factors[0], factors[1], factors[:, 0] = _STEP, _STEP_BACK, 1
    forward, back = factors.cumprod(axis=1)
    return forward, back
