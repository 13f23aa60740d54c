"""What each kernel computes, in PyTorch. This is also the engine's default."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

NO_EXPERT = -1


def rms_norm(states: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = states.float()
    scale = torch.linalg.vecdot(wide, wide).div_(states.shape[-1]).add_(eps).rsqrt_()
    normalized: Tensor = (wide * scale[..., None]).to(states.dtype)
    return normalized.mul_(weight)


def gather_context(cache: Tensor, slots: Tensor) -> Tensor:
    """[spans, KV heads, context, head size], from slots of [spans, context]."""
    return cache.index_select(0, slots.view(-1)).view(*slots.shape, *cache.shape[1:]).transpose(1, 2)


class Kernels:
    """Heads are [tokens, heads, head size], and a layer's cache is [slots, KV heads, head size]."""

    def counters(self) -> dict[str, int]:
        return {}

    def normalize_heads(self, heads: Tensor, weights: Tensor, eps: float) -> Tensor:
        return rms_norm(heads, weights, eps)

    def rotate_and_store(
        self,
        query_key: Tensor,
        value: Tensor,
        cos: Tensor,
        sin: Tensor,
        keys: Tensor,
        values: Tensor,
        slots: Tensor,
    ) -> Tensor:
        """Applies RoPE to the query heads and the key heads after them, caches keys and values, and returns
        the queries. `cos` and `sin` are [tokens, 1, head size], and the first half of `sin` is negated."""
        _, kv_heads, size = keys.shape
        rotated = (query_key * cos).addcmul_(query_key.roll(size // 2, -1), sin)
        keys.index_copy_(0, slots, rotated[:, -kv_heads:])
        values.index_copy_(0, slots, value)
        return rotated[:, :-kv_heads]

    def attend_decoding(
        self, queries: Tensor, keys: Tensor, values: Tensor, slots: Tensor, mask: Tensor | None
    ) -> Tensor:
        """Each token attends to its row of `slots`. `mask`, [tokens, 1, 1, context], is added to the scores,
        and hides the padding at the end of a row."""
        tokens, heads, size = queries.shape
        # The heads that share a KV head pass for its queries, so that the context is read only once.
        folded = queries.view(tokens, keys.shape[1], heads // keys.shape[1], size)
        context = gather_context(keys, slots), gather_context(values, slots)
        return scaled_dot_product_attention(folded, *context, mask).flatten(1, 2)

    def localize_experts(self, ids: Tensor, held: range) -> Tensor:
        """Each expert's number among those `held`; `NO_EXPERT` for any other, and for `NO_EXPERT`."""
        return torch.where((ids >= held.start) & (ids < held.stop), ids - held.start, NO_EXPERT)
