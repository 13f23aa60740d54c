"""Whether a token engine can take a prompt, and the job that it then gets."""

import random

from msgspec.structs import replace

from herder.core.capabilities import EngineInfo, SamplingFeature
from herder.core.errors import HerderError, InvalidRequest, Unsupported
from herder.core.job import Job
from herder.core.prompt import Prompt
from herder.core.request import Request, Sampling
from herder.formats.base import ModelFormat
from herder.formats.room import over_context
from herder.pipeline.media_checks import media_objection

UNSTATED_CONTEXT = 2**24


def new_job_id() -> str:
    """Of fixed length, since some engines abort by prefix."""
    return "herder-" + random.getrandbits(96).to_bytes(12).hex()


def refuse_relay_only(request: Request) -> None:
    if request.relay_only:
        names = ", ".join(request.relay_only)
        message = f"The workers of this model cannot honour {names}; only a relayed request keeps those"
        raise Unsupported(message, param=request.relay_only[0])


def context_length(info: EngineInfo, format: ModelFormat) -> int:
    return info.context_length or format.context_length or UNSTATED_CONTEXT


def too_long(prompt_tokens: int, output_tokens: int, limit: int, param: str) -> HerderError | None:
    if prompt_tokens + output_tokens <= limit:
        return None
    room = f", which leaves no room for {output_tokens} more" if prompt_tokens <= limit else ""
    return over_context(limit, f"{prompt_tokens}{room}", param)


def generation_objection(
    request: Request, prompt: Prompt, info: EngineInfo, format: ModelFormat
) -> HerderError | None:
    can, sampling = info.capabilities, request.sampling
    if not can.generates:
        return Unsupported(f"The model {request.model!r} does not generate text", param="model")
    if prompt.constraint and prompt.constraint.kind not in can.constraints:
        return Unsupported(f"The workers of this model cannot follow a {prompt.constraint.kind} constraint")
    if sampling.prompt_logprobs is not None and not can.prompt_logprobs:
        return Unsupported("The workers of this model cannot give prompt logprobs", param="echo")
    if sampling.logprobs_mode == "filtered" and not can.filtered_logprobs:
        message = f"The workers of this model ({info.runtime}) give only raw logprobs"
        return Unsupported(message, param="logprobs_mode")
    if can.lacks and (lacking := next((each for each in _features(sampling) if each in can.lacks), None)):
        return Unsupported(
            f"The workers of this model ({info.runtime}) cannot honour {lacking}", param=lacking
        )
    if (prompt.media or prompt.links) and (objection := media_objection(prompt, can.media)):
        return objection
    vocabulary = info.vocab_size or format.tokenizer.vocab_size
    for param, ids in (("logit_bias", sampling.logit_bias), ("stop_token_ids", sampling.stop_token_ids)):
        if ids and max(ids) >= vocabulary:
            message = f"{param} names the token {max(ids)}, but the vocabulary has {vocabulary} tokens"
            return InvalidRequest(message, param=param)
    param = "messages" if request.messages else "prompt"
    return too_long(len(prompt.ids), max(sampling.min_tokens, 1), context_length(info, format), param)


def _features(sampling: Sampling) -> list[SamplingFeature]:
    """Those that would change this answer."""
    used: dict[SamplingFeature, object] = {
        "temperature": sampling.temperature,
        "seed": sampling.seed is not None and sampling.temperature != 0,
        "logit_bias": sampling.logit_bias,
        "logprobs": sampling.logprobs is not None,
        "top_logprobs": sampling.logprobs or sampling.prompt_logprobs,
        "min_p": sampling.min_p,
        "min_tokens": sampling.min_tokens,
        "frequency_penalty": sampling.frequency_penalty,
        "presence_penalty": sampling.presence_penalty,
        "repetition_penalty": sampling.repetition_penalty not in (None, 1),
        "ignore_eos": sampling.ignore_eos,
    }
    return [feature for feature, value in used.items() if value]


def job_for(request: Request, prompt: Prompt, info: EngineInfo, format: ModelFormat) -> Job:
    sampling = _with_defaults(request.sampling, info, format)
    room = context_length(info, format) - len(prompt.ids)
    sampling.max_tokens = max(room if sampling.max_tokens is None else min(sampling.max_tokens, room), 1)
    return Job(
        id=new_job_id(),
        ids=prompt.ids,
        sampling=sampling,
        constraint=prompt.constraint,
        media=prompt.media,
        links=prompt.links,
    )


def _with_defaults(sampling: Sampling, info: EngineInfo, format: ModelFormat) -> Sampling:
    """The caller's values, then the worker's, then the checkpoint's."""
    filled = replace(sampling)
    for name, value in (info.sampling_defaults or format.sampling_defaults).items():
        if name != "max_tokens" and getattr(filled, name) is None:
            setattr(filled, name, int(value) if name == "top_k" else value)
    if not sampling.ignore_eos:
        # Engines may know only config.json's end tokens.
        filled.stop_token_ids = tuple(format.eos_token_ids.union(sampling.stop_token_ids))
    return filled
