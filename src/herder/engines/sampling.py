"""Sampling values and constraints, as engines' requests hold them. None is left to an engine's default."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from typing import Any, TypeVar, get_args

from herder.core.request import Constraint, ConstraintKind, Sampling

CONSTRAINTS: frozenset[ConstraintKind] = frozenset(get_args(ConstraintKind))
T = TypeVar("T")

INT32_MAX = 2**31 - 1
SMALLEST_FLOAT = 1e-9
"""Anything smaller could round to the wire's 0, which means "unset"."""
_FLEETING = ("max_tokens", "min_tokens", "seed", "logit_bias")
_LASTING = tuple(name for name in Sampling.__struct_fields__ if name not in _FLEETING)
REGEX_SYNTAX = re.compile(r"[\\^$.|?*+()\[\]{}]")
"""Grammar backends take fewer escapes than `re.escape` writes."""


def once_for_each_kind(work: Callable[[Sampling], T]) -> Callable[[Sampling], T]:
    """An application's requests sample alike. `work` sees only the fields that seldom differ among them."""

    @lru_cache(maxsize=256)
    def known(values: tuple[Any, ...]) -> T:
        return work(Sampling(**dict(zip(_LASTING, values, strict=True))))

    values_of = attrgetter(*_LASTING)
    return lambda sampling: known(values_of(sampling))


def distribution(sampling: Sampling, top_k_off: int = 0) -> dict[str, Any]:
    """The fields that every engine names alike."""
    return {
        "temperature": 1.0 if sampling.temperature is None else sampling.temperature,
        "top_p": 1.0 if sampling.top_p is None else max(sampling.top_p, SMALLEST_FLOAT),
        "top_k": min(max(sampling.top_k or 0, 0), INT32_MAX) or top_k_off,
        "min_p": sampling.min_p or 0.0,
        "repetition_penalty": max(sampling.repetition_penalty or 1.0, SMALLEST_FLOAT),
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
    }


def token_limit(sampling: Sampling) -> int | None:
    return None if sampling.max_tokens is None else min(sampling.max_tokens, INT32_MAX)


def least_tokens(sampling: Sampling) -> int:
    return min(sampling.min_tokens, token_limit(sampling) or INT32_MAX)


def table_size(sampling: Sampling) -> int | None:
    """For engines that read 0 as "no logprobs"."""
    return None if sampling.logprobs is None else max(sampling.logprobs, 1)


def basic(constraint: Constraint) -> Constraint:
    """For engines that have no field for any JSON object, or for a list of choices."""
    if constraint.kind == "json_object":
        return Constraint("json_schema", '{"type":"object"}')
    if constraint.kind == "choice":
        choices = (REGEX_SYNTAX.sub(r"\\\g<0>", each) for each in json.loads(constraint.value))
        return Constraint("regex", f"({'|'.join(choices)})")
    return constraint
