"""The kinds of request, and a random question of each."""

import random
from dataclasses import dataclass
from itertools import product

from herder.sim.vocabulary import random_text
from soak.fleet import POOLS, Pool
from soak.model import Picture, Question

FEATURES = {
    "chat": ("text", "tools", "image"),
    "completions": ("text",),
    "generate": ("text",),
    "responses": ("text", "tools", "image", "chained", "background"),
    "messages": ("text", "tools", "image"),
}
TOOL_CALL_ROOM = 200


@dataclass(frozen=True)
class Kind:
    pool: Pool
    api: str
    feature: str
    stream: bool

    def __str__(self) -> str:
        return f"{self.api} ({self.feature}, {'streamed' if self.stream else 'whole'}) on {self.pool.model}"

    def question(self, chance: random.Random) -> Question:
        """Beginnings and pictures recur, so that the caches both hit and evict."""
        text = f"{random_text(48, chance.randrange(16))} {random_text(40, chance.getrandbits(64))}"
        tools = self.feature == "tools"
        green = chance.choice((0, chance.randrange(256)))
        # Those of one or two tokens are too small for shared memory.
        picture = Picture(chance.randint(1, 8), green) if self.feature == "image" else None
        tokens = TOOL_CALL_ROOM if tools else chance.randint(1, 32)
        return Question(self.pool.model, text, tokens, self.stream, tools, picture)


GENERATING = tuple(
    Kind(pool, api, feature, stream)
    for pool, stream, api in product(POOLS, (False, True), FEATURES)
    for feature in FEATURES[api]
    if pool.generates
)
KINDS = GENERATING + tuple(Kind(pool, "embeddings", "text", False) for pool in POOLS if pool.embeds)
