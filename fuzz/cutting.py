"""Cuts an input as a network or a tokenizer might."""

import random
import zlib
from itertools import pairwise


def cuttings(whole):
    """Uncut, one unit at a time, and at places that follow from the input, so that a finding repeats."""
    chance = random.Random(zlib.crc32(ascii(whole).encode()))
    places = {0, len(whole), *chance.choices(range(len(whole) + 1), k=chance.randint(1, 12))}
    return [
        [whole[start:end] for start, end in pairwise(sorted(cuts))]
        for cuts in ({0, len(whole)}, range(len(whole) + 1), places)
    ]


def same_however_cut(read, whole):
    first, *others = map(read, cuttings(whole))
    for other in others:
        assert other == first, f"{whole!r}\nuncut: {first!r}\ncut:   {other!r}"
    return first
