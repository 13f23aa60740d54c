"""What the dialects' logprob shapes have in common."""

import math
from collections.abc import Sequence

from herder.core.events import TokenLogprob

IMPOSSIBLE = -9999.0
"""Stands for minus infinity, which JSON cannot write."""


def finite(logprob: float | None) -> float:
    return max(logprob, IMPOSSIBLE) if logprob is not None and math.isfinite(logprob) else IMPOSSIBLE


def token_text(entry: TokenLogprob) -> str:
    return entry.piece.decode(errors="replace")


def token_logprobs(entries: Sequence[TokenLogprob], alternatives: int) -> list[dict[str, object]]:
    """As the chat and Responses APIs give them."""
    return [
        {**_token(entry), "top_logprobs": [_token(other) for other in entry.alternatives[:alternatives]]}
        for entry in entries
    ]


def _token(entry: TokenLogprob) -> dict[str, object]:
    return {"token": token_text(entry), "logprob": finite(entry.logprob), "bytes": list(entry.piece)}


def ranked_prompt(entries: Sequence[TokenLogprob], alternatives: int) -> list[object]:
    """vLLM's `prompt_logprobs`: for each position, the candidates by token id."""
    return [None if entry.logprob is None else _ranked(entry, alternatives) for entry in entries]


def _ranked(entry: TokenLogprob, alternatives: int) -> dict[int, object]:
    ranked = [(None, entry), *enumerate(entry.alternatives[:alternatives], 1)]
    return {
        token.id: {"logprob": finite(token.logprob), "rank": rank, "decoded_token": token_text(token)}
        for rank, token in ranked
    }
