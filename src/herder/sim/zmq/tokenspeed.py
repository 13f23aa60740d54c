"""TokenSpeed 0.1.1's scheduler."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from herder.core.prompt import pack_ids
from herder.sim.answer import Limits, logprob_of
from herder.sim.script import SimCall, refusal
from herder.sim.zmq.base import Codec, Output
from herder.wire.tensors import Buffer


class Sampling(Struct, array_like=True):
    max_new_tokens: int | None
    stop: None
    stop_token_ids: list[int] | None
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    frequency_penalty: float
    presence_penalty: float
    repetition_penalty: float
    min_new_tokens: int
    json_schema: str | None
    regex: str | None
    ebnf: str | None
    structural_tag: str | None
    ignore_eos: bool
    skip_special_tokens: bool
    spaces_between_special_tokens: bool
    no_stop_trim: bool
    thinking_budget: int | None
    custom_params: dict[str, Any] | None
    stream_interval: int | None
    logit_bias: dict[str, float] | None
    seed: int | None
    logprobs: int | None
    n: int
    stop_strs: list[str] | None
    stop_str_max_len: int
    is_normalized: bool


class Add(Struct, array_like=True):
    name: Literal["TokenizedGenerateReqInput"]
    rid: str
    http_worker_ipc: None
    input_text: str | None
    input_ids: list[int]
    sampling: Sampling
    return_logprob: bool
    logprob_start_len: int
    top_logprobs_num: int
    token_ids_logprob: list[int] | None
    stream: bool


class TokenSpeedCodec(Codec):
    def ready(self) -> dict[str, Any]:
        own = {"vllm_version": "tokenspeed-0.1.1", "prefix_granularity": self.spec.engine.block_size}
        return super().ready() | own

    def read_add(self, call: SimCall, frames: list[bytes]) -> bool:
        try:
            call.request = add = msgspec.msgpack.decode(frames[0], type=Add)
            call.id, call.prompts = add.rid, [pack_ids(add.input_ids)]
        except (ValueError, OverflowError):
            return False
        return True

    def limits(self, call: SimCall) -> Limits:
        add, sampling = call.request, call.request.sampling
        unfit = sampling.is_normalized and (sampling.temperature < 1e-6 or sampling.top_k < 1)
        scores = (
            add.top_logprobs_num
            or add.token_ids_logprob
            or (add.return_logprob and add.logprob_start_len >= 0)
        )
        if sampling.n != 1 or unfit or scores:
            raise refusal("Invalid request")
        return Limits(
            max_tokens=sampling.max_new_tokens,
            stop_ids=tuple(sampling.stop_token_ids or ()),
            ignore_eos=sampling.ignore_eos,
            seed=sampling.seed or 0,
        )

    def step(self, outputs: Sequence[Output]) -> list[Buffer]:
        load, blocks = self.backend.load(self.rank), self.spec.engine.cache_blocks
        scored = [each.ids if each.call.request.return_logprob else () for each in outputs]
        batch = [
            "BatchTokenIDOutSlim",
            [each.call.id for each in outputs],
            [each.ids for each in outputs],
            [_reason(each) for each in outputs],
            [len(each.call.prompts[0]) for each in outputs],
            [len(each.call.sent) for each in outputs],
            [each.call.cached_tokens for each in outputs],
            [[logprob_of(id) for id in ids] for ids in scored],
            scored,
            *(
                self.rank,
                load.num_running_reqs,
                load.num_waiting_reqs,
                round(load.token_usage * blocks),
                blocks,
            ),
        ]
        return [msgspec.msgpack.encode(batch)]


def _reason(output: Output) -> str:
    """Any failure is a bare `abort`."""
    reason = output.finished.finish_reason if output.finished else ""
    return {"": "", "length": "length", "abort": "abort", "error": "abort"}.get(reason, "stop")
