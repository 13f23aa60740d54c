"""Builds a `Decoder` from a checkpoint.

`transformers` gives a skeleton of the model, with no weights. It says which weights exist, their shapes, and
which layers have biases or experts, so that no family needs code of its own here.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from herder.worker.experts.layer import Experts, Mixture
from herder.worker.experts.routers import Router
from herder.worker.kernels.reference import Kernels
from herder.worker.model.decoder import Attention, Decoder, Embedding, Layer, Mlp
from herder.worker.model.linear import Linear, dense_linear
from herder.worker.model.matrices import Matrix, WeightReader


def make_skeleton(auto_class: Any, config: Any, dtype: torch.dtype) -> Any:
    """Its parameters hold nothing. Its buffers, such as RoPE's frequencies, are real."""

    def hollow(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    with register_module_parameter_registration_hook(hollow):
        return auto_class.from_config(config, dtype=dtype, trust_remote_code=False).eval()


class Builder:
    def __init__(self, skeleton: Any, reader: WeightReader) -> None:
        self._skeleton = skeleton
        self._text = skeleton.get_decoder()
        self._config = skeleton.config.get_text_config()
        self._names = {module: name for name, module in skeleton.named_modules()}
        self._reader = reader

    def decoder(self, kernels: Kernels, router: Router) -> Decoder:
        embed, head = self._ends()
        return Decoder(
            embed=embed,
            rotary=self._text.rotary_emb.to(self._reader.device),
            layers=[self._layer(number, layer, router) for number, layer in enumerate(self._text.layers)],
            norm=self._tensor(self._text.norm),
            eps=self._config.rms_norm_eps,
            head=head,
            kernels=kernels,
            router=router,
        )

    def vision_model(self, embed: Embedding | None) -> Any:
        """The skeleton with the weights of all but its decoder, of which only the embeddings remain."""
        model = self._skeleton
        model.set_output_embeddings(None)
        self._text.layers = self._text.norm = self._text.embed_tokens = None
        weights = {
            name: self._reader.tensor(name, tuple(parameter.shape))
            for name, parameter in model.named_parameters()
        }
        model.load_state_dict(weights, assign=True)
        del self._text.embed_tokens
        self._text.embed_tokens = embed
        return model.to(self._reader.device)

    def _ends(self) -> tuple[Embedding, Linear]:
        """Neither is quantized as it loads: that costs much accuracy, and saves little in a large model."""
        reader, output = self._reader, self._skeleton.get_output_embeddings()
        ends = [self._text.embed_tokens, output]
        if output.weight is self._text.embed_tokens.weight:
            # A checkpoint may keep a tied weight under either name.
            ends = [end for end in ends if f"{self._names[end]}.weight" in reader.shards] or ends
        matrix = self._matrix(ends[0])
        narrow = matrix.stored.dtype.itemsize == 2 < reader.dtype.itemsize
        table = reader.join([matrix], matrix.stored.dtype if narrow else reader.dtype)
        shared = len(ends) == 1 and not narrow
        head = dense_linear(table if shared else self._tensor(ends[-1]), None, shared)
        return Embedding(table, reader.dtype), head

    def _layer(self, number: int, layer: Any, router: Router) -> Layer:
        return Layer(
            self._tensor(layer.input_layernorm),
            self._attention(number, layer.self_attn),
            self._tensor(layer.post_attention_layernorm),
            self._mixture(layer.mlp, router) if hasattr(layer.mlp, "experts") else self._mlp(layer.mlp),
        )

    def _attention(self, number: int, module: Any) -> Attention:
        config, norms = self._config, None
        if hasattr(module, "q_norm"):
            counts = (module.q_norm, config.num_attention_heads), (module.k_norm, config.num_key_value_heads)
            norms = torch.cat([self._tensor(norm).expand(heads, -1) for norm, heads in counts])
        qkv = self._linear(module.q_proj, module.k_proj, module.v_proj)
        return Attention(number, qkv, self._linear(module.o_proj), norms, config.rms_norm_eps)

    def _mlp(self, module: Any) -> Mlp:
        gate_up = self._linear(module.gate_proj, module.up_proj)
        return Mlp(gate_up, self._linear(module.down_proj), module.act_fn.forward)

    def _mixture(self, module: Any, router: Router) -> Mixture:
        held = [self._expert(module.experts, expert) for expert in router.held]
        gate = module.gate
        return Mixture(self._tensor(gate), gate.top_k, gate.norm_topk_prob, Experts(held), router)

    def _expert(self, module: Any, expert: int) -> Mlp:
        reader, name = self._reader, self._names[module]
        _, hidden, inner = module.down_proj.shape
        shapes = {"gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner)}
        alone = {f"{name}.{expert}.{part}.weight": shape for part, shape in shapes.items()}
        stacks = {f"{name}.{part}": tuple(stack.shape) for part, stack in module.named_parameters()}
        if not any(stack in reader.shards for stack in stacks):
            *gate_up, down = (reader.matrix(part, shape) for part, shape in alone.items())
        elif twice := [part for part in alone if part in reader.shards]:
            raise reader.shards.refusal(f"has the weight {twice[0]} twice: alone, and in a stack of experts")
        else:
            *gate_up, down = (reader.matrix(stack, shape, expert) for stack, shape in stacks.items())
        return Mlp(reader.linear(gate_up), reader.linear([down]), module.act_fn.forward)

    def _linear(self, *modules: Any) -> Linear:
        biases = [self._tensor(module, "bias") for module in modules if module.bias is not None]
        matrices = [self._matrix(module) for module in modules]
        return self._reader.linear(matrices, torch.cat(biases) if biases else None)

    def _matrix(self, module: Any) -> Matrix:
        return self._reader.matrix(f"{self._names[module]}.weight", tuple(module.weight.shape))

    def _tensor(self, module: Any, name: str = "weight") -> Tensor:
        return self._reader.tensor(f"{self._names[module]}.{name}", tuple(getattr(module, name).shape))
