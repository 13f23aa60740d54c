import random

import pytest

from herder.core.prompt import pack_ids
from herder.routing.keys import FEW_IDS, block_keys


@pytest.mark.parametrize("block_size", [1, 16, 64])
def test_short_and_long_prompts_give_a_shared_start_the_same_keys(block_size):
    ids = pack_ids(random.Random(block_size).choices(range(2**32), k=4 * FEW_IDS))

    short, long = block_keys(ids[:FEW_IDS], block_size), block_keys(ids, block_size)

    assert short == long[: FEW_IDS // block_size]
    assert block_keys(ids[FEW_IDS : 2 * FEW_IDS], block_size, short[-1]) == long[len(short) : 2 * len(short)]
