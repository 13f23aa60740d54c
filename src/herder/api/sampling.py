"""The sampling and stop parameters, which every generating dialect spells alike."""

from collections.abc import Mapping
from typing import Literal

from herder.api.beams import read_beams
from herder.api.fields import Fields, as_integer, as_number, check_length, invalid, quoted, wrong_type
from herder.api.limits import (
    MAX_FLOAT32,
    MAX_INT32,
    MAX_N,
    MAX_STOP_LENGTH,
    MAX_STOP_STRINGS,
    MAX_TOP_LOGPROBS,
)
from herder.api.prompts import as_token_ids
from herder.core.request import Decoding, Sampling

LOGPROBS_MODES: Mapping[str, Literal["raw", "filtered"]] = {
    "raw": "raw",
    "filtered": "filtered",
    "raw_logprobs": "raw",
    "processed_logprobs": "filtered",
}


def read_n(fields: Fields) -> int:
    n = fields.integer("n", 1, MAX_N, default=1)
    if fields.integer("best_of", n, default=n) > n:
        fields.relay_only("best_of")
    return n


def read_token_limit(fields: Fields, least: int = 1) -> int | None:
    max_tokens = fields.integer("max_tokens", least)
    return fields.integer("max_completion_tokens", 1) or max_tokens


def read_sampling(
    fields: Fields,
    max_tokens: int | None,
    n: int = 1,
    *,
    min_tokens_key: str = "min_tokens",
    max_temperature: float = 2,
) -> Sampling:
    """Everything but the logprobs, which each dialect asks for in its own way."""
    min_tokens = fields.integer(min_tokens_key, 0, default=0)
    if max_tokens is not None and min_tokens > max_tokens:
        raise invalid(fields.param(min_tokens_key), f"{min_tokens} is above the token limit of {max_tokens}")
    top_k = fields.integer("top_k", -1)
    seed = fields.integer("seed", -(2**63), 2**63 - 1)
    seed = fields.integer("sampling_seed", -(2**63), 2**63 - 1) if seed is None else seed
    stop_ids = fields.take("stop_token_ids")
    return Sampling(
        temperature=fields.number("temperature", 0, max_temperature),
        top_p=_positive(fields, "top_p", 1),
        top_k=0 if top_k == -1 else top_k,
        min_p=fields.number("min_p", 0, 1),
        repetition_penalty=_positive(fields, "repetition_penalty", MAX_FLOAT32),
        frequency_penalty=fields.number("frequency_penalty", -2, 2) or 0.0,
        presence_penalty=fields.number("presence_penalty", -2, 2) or 0.0,
        max_tokens=max_tokens,
        min_tokens=min_tokens,
        seed=None if seed == -1 else seed,  # vLLM's way to give none.
        stop_token_ids=()
        if stop_ids is None
        else tuple(as_token_ids(fields.param("stop_token_ids"), stop_ids)),
        ignore_eos=fields.flag("ignore_eos"),
        logit_bias=_read_logit_bias(fields),
        logprobs_mode=LOGPROBS_MODES.get(fields.word("logprobs_mode", LOGPROBS_MODES) or ""),
        beams=read_beams(fields, n),
    )


def read_alternatives(fields: Fields, key: str) -> int | None:
    """How many top logprobs to give. vLLM reads -1 as the whole vocabulary."""
    count = fields.integer(key, -1, MAX_TOP_LOGPROBS)
    if count == -1:
        fields.relay_only(key)
        return None
    return count


def read_decoding(fields: Fields, token_ids: bool) -> Decoding:
    return Decoding(
        stop=read_stop(fields, "stop"),
        include_stop=fields.flag("include_stop_str_in_output") | fields.flag("no_stop_trim"),
        skip_special_tokens=fields.flag("skip_special_tokens", True),
        token_ids=token_ids,
    )


def _positive(fields: Fields, key: str, most: float) -> float | None:
    value = fields.number(key, 0, most)
    if value == 0:
        raise invalid(fields.param(key), "expected more than 0, but got 0", "decimal_below_min_value")
    return value


def _read_logit_bias(fields: Fields) -> dict[int, float] | None:
    given = fields.optional("logit_bias", dict)
    if not given:
        return None
    param = fields.param("logit_bias")
    biases = {}
    for key, bias in given.items():
        try:
            token = int(key)
        except ValueError:
            raise invalid(param, f"expected token ids as keys, but got {quoted(key)}") from None
        # vLLM clamps to OpenAI's range, and its users ban tokens with far larger values.
        bias = min(max(as_number(param, bias, -MAX_FLOAT32, MAX_FLOAT32), -100.0), 100.0)
        biases[as_integer(param, token, 0, MAX_INT32)] = bias
    return biases


def read_stop(fields: Fields, key: str) -> tuple[str, ...]:
    stop = fields.take(key)
    if stop is None or stop == []:
        return ()
    param = fields.param(key)
    strings = stop if type(stop) is list else [stop]
    check_length(param, strings, MAX_STOP_STRINGS)
    for string in strings:
        if type(string) is not str:
            raise wrong_type(param, "a string or an array of strings", string)
        if not 0 < len(string) <= MAX_STOP_LENGTH:
            raise invalid(param, f"a stop string has 1 to {MAX_STOP_LENGTH} characters, not {len(string)}")
    return tuple(strings)
