"""vLLM's EngineCore, in the layout of the version that the worker poses as."""

import time
from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from herder.core.media import Span, Tensor
from herder.core.prompt import pack_ids
from herder.sim.answer import Limits, top_logprobs
from herder.sim.script import SimCall
from herder.sim.zmq.base import Codec, Fatal, Output
from herder.wire.batches import ReceivedItem
from herder.wire.tensors import Buffer
from herder.wire.zmq_arrays import pack, unpack

FINISH_REASONS = {"length": 1, "abort": 2, "error": 3}
ENCODER_KEYS = {"image": "pixel_values", "video": "pixel_values_videos"}
CACHE_COUNTS = [f"{kind}{count}" for kind in ("", "preempted_") for count in ("requests", "queries", "hits")]
Penalty = Annotated[float, Meta(ge=-2, le=2)]


class Sampling(Struct):
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0)] = 1.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    max_tokens: Annotated[int, Meta(ge=1)] | None = 16
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    seed: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    stop_token_ids: list[int] | None = None
    eos_token_id: int | None = msgspec.field(default=None, name="_eos_token_id")
    logit_bias: dict[int, float] | None = None
    structured_outputs: dict[str, Any] | None = None
    extra_args: dict[str, Any] | None = None


class _Element(Struct):
    data: Any
    field: tuple[Literal["batched", "flat", "shared"], dict[str, Any]]


class _Position(Struct):
    offset: int
    length: int
    is_embed: Any = None


class _Feature(Struct):
    data: dict[str, _Element]
    modality: Literal["image", "video"]
    identifier: str
    mm_position: _Position


class Add(Struct, array_like=True):
    request_id: str
    prompt_token_ids: Any
    mm_features: list[_Feature] | None
    sampling_params: Sampling
    pooling_params: None
    arrival_time: float
    lora_request: None
    cache_salt: str | None
    data_parallel_rank: int | None


class VllmCodec(Codec):
    def ready(self) -> dict[str, Any]:
        return super().ready() | {
            "vllm_version": self.spec.version,
            "block_size": self.spec.engine.block_size,
        }

    def read_add(self, call: SimCall, frames: list[bytes]) -> bool:
        try:
            call.request = add = msgspec.msgpack.decode(frames[0], type=Add)
            if tuple(map(int, self.spec.version.split(".")[:2])) >= (0, 34):
                ids = unpack(add.prompt_token_ids, frames).tolist()
            else:
                ids = msgspec.convert(add.prompt_token_ids, list[int])
            call.prompts = [pack_ids(ids)]
            call.media = [_item(each, frames) for each in add.mm_features or ()]
        except (ValueError, KeyError, OverflowError) as error:
            raise Fatal from error
        sampling = add.sampling_params
        if sampling.min_tokens > (sampling.max_tokens or sampling.min_tokens):
            raise Fatal
        if sampling.structured_outputs is not None and not sampling.structured_outputs.get("_backend"):
            raise Fatal
        call.id, call.params = add.request_id, (sampling.extra_args or {}).get("kv_transfer_params")
        return True

    def limits(self, call: SimCall) -> Limits:
        """The engine knows no end token but the one that it is told."""
        sampling: Sampling = call.request.sampling_params
        stops = [*(sampling.stop_token_ids or ()), sampling.eos_token_id]
        return Limits(
            max_tokens=sampling.max_tokens,
            min_tokens=sampling.min_tokens,
            stop_ids=tuple(sampling.stop_token_ids or ()),
            ignore_eos=self.backend.tokenizer.eos not in stops,
            seed=sampling.seed or 0,
        )

    def step(self, outputs: Sequence[Output]) -> list[Buffer]:
        frames: list[Buffer] = []
        load = self.backend.load(self.rank)
        stats = {
            "num_running_reqs": load.num_running_reqs,
            "num_waiting_reqs": load.num_waiting_reqs,
            "kv_cache_usage": load.token_usage,
            **dict.fromkeys(("num_skipped_waiting_reqs", "step_counter", "current_wave"), 0),
            "prefix_cache_stats": {"reset": False, **dict.fromkeys(CACHE_COUNTS, 0)},
            "kv_cache_eviction_events": [],
        }
        entries = [self._entry(output, frames) for output in outputs]
        return [msgspec.msgpack.encode([self.rank, entries, stats, time.monotonic()]), *frames]

    def utility(self, payload: bytes) -> bytes:
        _, number, method, _ = msgspec.msgpack.decode(payload)
        if method == "reset_prefix_cache":
            reply = [number, None, [None, self.backend.engines[self.rank].flush()]]
        elif method == "get_supported_tasks":
            reply = [number, None, [None, ["embed" if self.spec.embedding_model else "generate"]]]
        elif method == "collective_rpc":
            reply = [number, None, [None, [self._layers()]]]
        else:
            reply = [number, f"Call to {method} method failed", None]
        return msgspec.msgpack.encode([self.rank, [], None, time.monotonic(), reply])

    def _layers(self) -> str:
        tower = "FusedMMInputNorm" if self.spec.media.dtype == "uint8" else "IdentityInputNorm"
        size = self.backend.tokenizer.vocab_size
        return (
            f"Model(\n  (visual): {tower if self.spec.media.modalities else 'StageMissingLayer'}()\n"
            f"  (lm_head): ParallelLMHead(num_embeddings={size}, org_vocab_size={size})\n)"
        )

    def _entry(self, output: Output, frames: list[Buffer]) -> list[object]:
        call, sampling = output.call, output.call.request.sampling_params
        entry: list[object] = [call.id, output.ids, *[None] * 11, 0]
        if sampling.logprobs is not None and output.ids:
            entry[2] = self._scores(output.ids, sampling.logprobs, "<i4", "<f4", frames)
        if output.position == 0:
            if sampling.prompt_logprobs is not None and not call.received:
                entry[3] = self._scores(
                    call.prompts[0][1:], sampling.prompt_logprobs, "int32", "float32", frames
                )
            entry[11] = {"num_prompt_tokens": len(call.prompts[0]), "num_cached_tokens": call.cached_tokens}
        if finished := output.finished:
            entry[5] = FINISH_REASONS.get(finished.finish_reason, 0)
            by_id = not entry[5] and output.ids and output.ids[-1] in (sampling.stop_token_ids or ())
            entry[6], entry[8] = output.ids[-1] if by_id else None, call.receipt
        return entry

    def _scores(self, ids: Sequence[int], top: int, whole: str, real: str, frames: list[Buffer]) -> object:
        size = self.backend.tokenizer.vocab_size
        rows = [[*top_logprobs(id, 1, size), *top_logprobs(id, top, size)] for id in ids]
        table = np.array(rows, "<f4").reshape(len(ids), top + 1, 2)
        return [
            pack(whole, table.shape[:2], table[..., 0].astype("<i4").tobytes(), frames),
            pack(real, table.shape[:2], table[..., 1].tobytes(), frames),
            pack(whole, [len(ids)], np.ones(len(ids), "<i4").tobytes(), frames),
            None,
        ]


def _item(feature: _Feature, frames: list[bytes]) -> ReceivedItem:
    tensors = {}
    for name, element in feature.data.items():
        values = unpack(element.data, frames)
        shape = (1, *values.shape) if element.field[0] == "batched" else values.shape
        tensors[name] = Tensor(element.data[0], shape, values.tobytes())
    where = feature.mm_position
    mask = [True] * where.length if where.is_embed is None else unpack(where.is_embed, frames).tolist()
    runs = [list(run) for embeds, run in groupby(range(where.length), mask.__getitem__) if embeds]
    return ReceivedItem(
        modality=feature.modality,
        hash=feature.identifier,
        encoder_input=tensors.pop(ENCODER_KEYS[feature.modality]),
        side_tensors=tensors,
        placeholder_token=None,
        span=Span(where.offset, where.length),
        ranges=tuple(Span(where.offset + run[0], len(run)) for run in runs),
    )
