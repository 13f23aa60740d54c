"""An item's place in a prompt, in token ids."""

from itertools import groupby

from msgspec import Struct

from herder.core.media import Span
from herder.core.prompt import TokenIds, pack_ids
from herder.media.families.base import Encode, Expansion


class Layout(Struct, frozen=True):
    lead: str
    body: TokenIds
    trail: str
    placeholder: int
    runs: tuple[Span, ...]
    """Of the placeholder, from the start of `body`."""

    @classmethod
    def of(cls, expansion: Expansion, placeholder: int, encode: Encode) -> "Layout":
        body, runs, offset = pack_ids(expansion.token_ids(encode)), [], 0
        for embedded, tokens in groupby(body, placeholder.__eq__):
            length = len(list(tokens))
            if embedded:
                runs.append(Span(offset, length))
            offset += length
        return cls(expansion.lead, body, expansion.trail, placeholder, tuple(runs))

    @property
    def embeddings(self) -> int:
        return sum(run.length for run in self.runs)
