"""Chooses the encoder of a media item."""

from collections.abc import Sequence
from itertools import count
from random import Random

from xxhash import xxh3_64_intdigest

from herder.core.media import MediaItem
from herder.fleet.lease import Lease
from herder.fleet.worker import Worker


class EncoderChoice:
    def __init__(self, policy: str, random: Random) -> None:
        self._policy = policy
        self._random = random
        self._turns = count()

    def lease(self, item: MediaItem, encoders: Sequence[Worker]) -> Lease:
        if self._policy == "random":
            return Lease(self._random.choice(encoders))
        if self._policy == "round_robin":
            return Lease(encoders[next(self._turns) % len(encoders)])
        # Each item ranks the encoders in its own order, so a repeat finds its embedding cached.
        return Lease(min(encoders, key=lambda each: xxh3_64_intdigest(f"{item.hash} {each.url}".encode())))
