"""No server stands before these engines, and one request that they cannot decode stops them for everyone."""

import math
from collections.abc import Iterable

import numpy as np

from herder.core.errors import Fault, WorkerError
from herder.core.job import Job
from herder.core.request import Sampling
from herder.engines.sampling import once_for_each_kind

MAX_LOGPROBS = 20
FEW_IDS = 256
"""For fewer, calling NumPy costs more than it saves."""
RANGES = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0, 2**64),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
}


def check(job: Job, context_length: int, vocab_size: int | None) -> None:
    """The values may have come from a checkpoint's defaults, which no dialect has seen."""
    sampling, size = job.sampling, vocab_size or 2**31
    _check_ranges(sampling)
    if not 0 < len(job.ids) < context_length:
        message = f"This model's maximum context length is {context_length} tokens"
        error = _refusal(f"{message}, and a prompt needs at least one; this has {len(job.ids)}", "prompt")
        error.code = "context_length_exceeded" if job.ids else error.code
        raise error
    highest = max(job.ids) if len(job.ids) < FEW_IDS else int(np.frombuffer(job.ids, np.uint32).max())
    _check_ids("prompt", (highest,), size)
    _check_ids("stop_token_ids", sampling.stop_token_ids, size)
    if bias := sampling.logit_bias:
        if not all(map(math.isfinite, bias.values())):
            raise _refusal("logit_bias must hold finite numbers", "logit_bias")
        _check_ids("logit_bias", bias, size)


@once_for_each_kind
def _check_ranges(sampling: Sampling) -> None:
    for name, (least, most) in RANGES.items():
        if (value := getattr(sampling, name)) is not None and not least <= value <= most:
            raise _refusal(f"This model's workers take a {name} from {least} to {most:g}, not {value}", name)


def _check_ids(name: str, ids: Iterable[int], vocab_size: int) -> None:
    for id in ids:
        if not 0 <= id < vocab_size:
            raise _refusal(f"{name} holds the token {id}, which is outside the model's vocabulary", name)


def _refusal(message: str, param: str) -> WorkerError:
    error = WorkerError(message, Fault.CLIENT, status=400, code="invalid_request")
    error.param = param
    return error
