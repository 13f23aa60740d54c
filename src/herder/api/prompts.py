"""Plain prompts: a text, token ids, or a batch of either."""

from typing import Annotated, Any

import msgspec

from herder.api.fields import as_integer, check_length, invalid, wrong_type
from herder.api.limits import MAX_CHOICES, MAX_INT32

_IDS = list[Annotated[int, msgspec.Meta(ge=0, le=MAX_INT32)]]


def as_token_ids(param: str, value: object) -> list[int]:
    if type(value) is not list:
        raise wrong_type(param, "an array of token ids", value)
    try:
        return msgspec.convert(value, _IDS)
    except msgspec.ValidationError:
        return [as_integer(f"{param}[{i}]", item, 0, MAX_INT32) for i, item in enumerate(value)]


def is_batch(value: object) -> bool:
    return type(value) is list and bool(value) and type(value[0]) in (str, list)


def as_prompts(param: str, value: Any, most: int = MAX_CHOICES) -> list[str | list[int]]:
    if not is_batch(value):
        return [_as_prompt(param, value)]
    check_length(param, value, most)
    return [_as_prompt(f"{param}[{i}]", item) for i, item in enumerate(value)]


def _as_prompt(param: str, value: object) -> str | list[int]:
    if type(value) is str:
        return value
    if type(value) is not list:
        raise wrong_type(param, "a string or an array", value)
    check_length(param, value)
    return as_token_ids(param, value)


def check_choices(param: str, prompts: int, n: int) -> None:
    if prompts * n > MAX_CHOICES:
        raise invalid(param, f"{prompts} prompts with {n} choices each are more than {MAX_CHOICES} choices")
