"""The forward pass of every generating model. A step's tokens lie end to end, one to a row."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from herder.worker.experts.routers import Router
from herder.worker.kernels.reference import Kernels, rms_norm
from herder.worker.model.attention import AttentionPlan, attend
from herder.worker.model.linear import Linear


@dataclass(frozen=True)
class Step:
    """What every layer of one step shares."""

    plan: AttentionPlan
    cos: Tensor
    sin: Tensor
    kernels: Kernels


@dataclass(frozen=True)
class Mlp:
    gate_up: Linear
    down: Linear
    activation: Callable[[Tensor], Tensor]

    def __call__(self, states: Tensor) -> Tensor:
        gate, up = self.gate_up(states).chunk(2, dim=1)
        return self.down(self.activation(gate).mul_(up))


@dataclass(frozen=True)
class Attention:
    layer: int
    qkv: Linear
    output: Linear
    head_norms: Tensor | None
    """[query heads + KV heads, head size], in the families that normalize queries and keys."""
    eps: float

    def __call__(self, states: Tensor, step: Step) -> Tensor:
        keys, values = step.plan.cache.layers[self.layer]
        _, kv_heads, size = keys.shape
        heads = self.qkv(states).view(len(states), -1, size)
        query_key, value = heads[:, :-kv_heads], heads[:, -kv_heads:]
        if self.head_norms is not None:
            query_key = step.kernels.normalize_heads(query_key, self.head_norms, self.eps)
        queries = step.kernels.rotate_and_store(
            query_key, value, step.cos, step.sin, keys, values, step.plan.new_slots
        )
        return self.output(attend(step.plan, queries, keys, values, step.kernels))


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    attention: Attention
    mlp_norm: Tensor
    mlp: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Embedding:
    table: Tensor
    dtype: torch.dtype

    def __call__(self, ids: Tensor) -> Tensor:
        return self.table[ids].to(self.dtype)


@dataclass(frozen=True, kw_only=True)
class Decoder:
    embed: Embedding
    rotary: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    """The family's own module from `transformers`, which knows its RoPE type and its axes."""
    layers: list[Layer]
    norm: Tensor
    eps: float
    head: Linear
    kernels: Kernels
    router: Router

    @property
    def device(self) -> torch.device:
        return self.norm.device

    @property
    def dtype(self) -> torch.dtype:
        return self.norm.dtype

    def counters(self) -> dict[str, int]:
        return self.router.counters() | self.kernels.counters()

    def forward(
        self,
        plan: AttentionPlan,
        position_ids: Tensor,
        input_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        visual_pos_masks: Tensor | None = None,
        deepstack_visual_embeds: Sequence[Tensor] = (),
    ) -> Tensor:
        """Takes a batch of one, as the decoders of `transformers` do, and returns [tokens, hidden size]."""
        if inputs_embeds is None:
            assert input_ids is not None
            inputs_embeds = self.embed(input_ids)
        states = inputs_embeds[0]
        cos, sin = (each[0, :, None] for each in self.rotary(states, position_ids))
        # The sign of RoPE's rotation goes into the sines once, not into the heads of every layer.
        sin[..., : sin.shape[-1] // 2].neg_()
        step = Step(plan, cos, sin, self.kernels)
        self.router.begin_step(len(states))
        for number, layer in enumerate(self.layers):
            states += layer.attention(rms_norm(states, layer.attention_norm, self.eps), step)
            states += layer.mlp(rms_norm(states, layer.mlp_norm, self.eps))
            if visual_pos_masks is not None and number < len(deepstack_visual_embeds):
                states[visual_pos_masks[0]] += deepstack_visual_embeds[number]
        return rms_norm(states, self.norm, self.eps)

    def lend_experts(self) -> None:
        """A step with no tokens of its own, in which this rank's experts work for the other ranks."""
        self.router.begin_step(0)
        with torch.inference_mode():
            for layer in self.layers:
                if not isinstance(layer.mlp, Mlp):
                    layer.mlp(self.norm.new_empty(0, len(self.norm)))
