"""A job as an `EngineCoreRequest`."""

import re
import time
from collections.abc import Sequence
from functools import lru_cache

import msgspec

from herder.core.errors import Unsupported
from herder.core.job import Job
from herder.core.media import Dtype, MediaItem, Tensor
from herder.core.request import Constraint
from herder.engines.media_layout import flat_tensors
from herder.engines.sampling import basic, distribution, least_tokens, once_for_each_kind, token_limit
from herder.engines.zmq.peer import Ready
from herder.engines.zmq.xgrammar import unenforceable
from herder.wire.tensors import Buffer
from herder.wire.zmq_arrays import pack

PACKED_IDS_SINCE = (0, 34)
GRAMMAR_BACKEND = "xgrammar"
"""An engine keeps the first one that it is asked for. This one fails on a grammar that it cannot compile,
where llguidance would end the answer at once, as if it were whole."""

_distribution = once_for_each_kind(distribution)


def add(job: Job, ready: Ready, dtype: Dtype) -> list[Buffer]:
    frames: list[Buffer] = []
    ids: object = job.ids.tolist()
    if _packs_ids(ready.vllm_version):
        ids = pack("<i4", [len(job.ids)], job.ids.tobytes(), frames)
    media = _features(job.media, dtype, frames) if job.media else None
    request = [job.id, ids, media, _sampling(job, ready), None, time.time(), None, None, None]
    return [msgspec.msgpack.encode(request), *frames]


@lru_cache(maxsize=16)
def _packs_ids(version: str) -> bool:
    """A build with no release number counts as the newest."""
    numbers = tuple(map(int, re.findall(r"\d{1,9}", version)[:2]))
    return numbers >= PACKED_IDS_SINCE or numbers < (0, 2)


def _sampling(job: Job, ready: Ready) -> dict[str, object]:
    """The engine knows no end token, but the job's stop tokens hold them all."""
    sampling, room = job.sampling, ready.max_model_len - len(job.ids)
    limit = min(token_limit(sampling) or room, room)
    params: dict[str, object] = {
        **_distribution(sampling),
        "max_tokens": limit,
        "min_tokens": sampling.min_tokens and min(least_tokens(sampling), limit),
        "seed": None if sampling.seed is None else sampling.seed % 2**63,
        "logprobs": sampling.logprobs,
        "prompt_logprobs": sampling.prompt_logprobs,
        "stop_token_ids": sampling.stop_token_ids,
        "_all_stop_token_ids": sampling.stop_token_ids,
        "ignore_eos": sampling.ignore_eos,
        "logit_bias": sampling.logit_bias,
    }
    if job.constraint:
        params["structured_outputs"] = _constraint(job.constraint) | {"_backend": GRAMMAR_BACKEND}
    if job.leg and job.leg.params:
        params["extra_args"] = {"kv_transfer_params": job.leg.params}
    return params


def _constraint(constraint: Constraint) -> dict[str, object]:
    constraint = basic(constraint)
    if what := unenforceable(constraint):
        raise Unsupported(f"The workers of this model cannot enforce {what}")
    return {"json" if constraint.kind == "json_schema" else constraint.kind: constraint.value}


def _features(items: Sequence[MediaItem], dtype: Dtype, frames: list[Buffer]) -> list[dict[str, object]]:
    flat = {
        modality: flat_tensors([each for each in items if each.modality == modality])
        for modality in {item.modality for item in items}
    }
    features: list[dict[str, object]] = []
    for item in items:
        tensors = {item.encoder_key: item.encoder_input.tensor(dtype), **item.side_tensors}
        data = {
            name: _element(tensor, name in flat[item.modality], name in item.cpu_keys, frames)
            for name, tensor in tensors.items()
        }
        position = {"offset": item.span.offset, "length": item.span.length, "is_embed": _mask(item, frames)}
        identity = {"identifier": item.hash, "mm_hash": item.hash}
        features.append({"data": data, "modality": item.modality, **identity, "mm_position": position})
    return features


def _element(tensor: Tensor, flat: bool, on_cpu: bool, frames: list[Buffer]) -> dict[str, object]:
    field: tuple[str, dict[str, object]] = "batched", {"keep_on_cpu": on_cpu}
    if flat:
        field = "flat", {"slices": [[0, tensor.shape[0], None]], "dim": 0, "keep_on_cpu": on_cpu}
    shape = tensor.shape if flat else tensor.shape[1:]
    return {"data": pack(tensor.dtype, shape, tensor.data, frames), "field": field}


def _mask(item: MediaItem, frames: list[Buffer]) -> object:
    if item.ranges == (item.span,):
        return None
    mask = bytearray(item.span.length)
    for run in item.ranges:
        start = run.offset - item.span.offset
        mask[start : start + run.length] = b"\1" * run.length
    return pack("bool", [len(mask)], bytes(mask), frames)
