"""Logprobs, from the lists in which engines report them."""

from collections.abc import Iterable, Sequence

from herder.core.errors import WorkerError
from herder.core.job import Logprob

Table = Iterable[tuple[int, float]]


def logprobs_of(
    ids: Sequence[int], values: Sequence[float | None], tables: Sequence[Table], alternatives: int
) -> list[Logprob]:
    if len(values) != len(ids):
        raise WorkerError("The worker did not give a logprob for each token")
    best = [tuple(sorted(table, key=lambda entry: -entry[1])[:alternatives]) for table in tables]
    best += [()] * (len(ids) - len(best))
    return [Logprob(*entry) for entry in zip(ids, values, best, strict=False)]
