"""Traces hold block ids and no text. This gives each block a fixed run of tokens."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

BlockIds = NDArray[np.uint64]

MAX_TOKENS = 100_000_000
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Blocks(Struct, frozen=True):
    ids: BlockIds
    size: int
    """The recorded tokens that each id stands for."""
    shared: int = 0
    """The leading blocks whose content depends on `prefix_kind` and their place, not on their ids."""
    prefix_kind: int = 0


class Prompt(Struct, frozen=True):
    """A recipe for a prompt, which is only spelled out when it is sent."""

    blocks: Blocks
    length: int
    divisor: int = 1
    """The recorded tokens that each of its tokens stands for."""
    owner: int = 0
    """Prompts of different owners have only their shared blocks in common."""
    seed: int = 0
    """Prompts of different seeds have nothing in common, so that one run leaves no hits for the next."""

    def keys(self) -> BlockIds:
        """A number for each token, which two prompts have in common as far as their blocks agree."""
        blocks = self.blocks
        owner, prefix, seed = _mix(
            np.array([2 * self.owner, 2 * blocks.prefix_kind + 1, self.seed], np.uint64)
        )
        content = np.append(blocks.ids, _GOLDEN) ^ owner  # The last stands for a tail that has no id.
        content[: blocks.shared] = prefix
        chain = np.cumsum(_mix(content + _places(len(content)) * _GOLDEN), dtype=np.uint64)
        places = _places(self.length)
        last_recorded = (places + np.uint64(1)) * np.uint64(self.divisor) - np.uint64(1)
        block_of = np.minimum(last_recorded // np.uint64(blocks.size), np.uint64(len(chain) - 1))
        return _mix((chain[block_of] ^ seed) + places * _GOLDEN)

    def symbols(self, vocabulary: int) -> NDArray[np.uint32]:
        return (self.keys() % np.uint64(vocabulary)).astype(np.uint32)


def _places(count: int) -> BlockIds:
    return np.arange(count, dtype=np.uint64)


def _mix(values: BlockIds) -> BlockIds:
    """SplitMix64's finalizer."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
