"""Paged attention. Where a step's tokens attend is worked out once, in a plan that every layer follows."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from herder.worker.kernels.reference import Kernels, gather_context
from herder.worker.scheduler import Span

MAX_GROUP_SLOTS = 2**16


@dataclass(frozen=True)
class KvShape:
    layers: int
    heads: int
    head_size: int
    block_size: int
    dtype: torch.dtype

    @property
    def block_bytes(self) -> int:
        return 2 * self.layers * self.block_size * self.heads * self.head_size * self.dtype.itemsize


class KvCache:
    """A slot holds one token: `block * block_size + offset`."""

    def __init__(self, shape: KvShape, blocks: int, device: torch.device) -> None:
        self.block_size = shape.block_size
        self.device = device
        self.dtype = shape.dtype
        # Left unwritten, so that main memory is only taken as blocks come into use.
        size = (shape.layers, 2, blocks * shape.block_size, shape.heads, shape.head_size)
        self.storage = torch.empty(size, dtype=shape.dtype, device=device)
        self.layers = [(keys, values) for keys, values in self.storage]


@dataclass(frozen=True)
class Group:
    """Neighbouring spans that attend in one call: a chunk of one prompt, or several single tokens."""

    rows: slice
    slots: Tensor
    """[spans, context]: each span's context, padded to the longest."""
    mask: Tensor | None


@dataclass(frozen=True)
class AttentionPlan:
    cache: KvCache
    new_slots: Tensor
    groups: list[Group]


def attention_order(span: Span) -> tuple[int, int]:
    """Sorting by this puts spans that can share a group side by side."""
    return span.length, span.end


def plan_attention(cache: KvCache, spans: list[Span]) -> AttentionPlan:
    groups, new_slots, row = [], [], 0
    for members in _gather_alike(spans):
        width, length = members[-1].end, members[0].length
        # Padding repeats a span's first slot: an unwritten one may hold a NaN, which no mask hides.
        slots = torch.empty(len(members), width, dtype=torch.int64)
        for context, span in zip(slots, members, strict=True):
            starts = torch.tensor(span.blocks)[:, None] * cache.block_size
            context[: span.end] = (starts + torch.arange(cache.block_size)).flatten()[: span.end]
            context[span.end :] = span.blocks[0] * cache.block_size
            new_slots.append(context[span.start : span.end])
        rows = slice(row, row := row + length * len(members))
        groups.append(Group(rows, slots.to(cache.device), _mask(cache, members)))
    return AttentionPlan(cache, torch.cat(new_slots).to(cache.device), groups)


def _gather_alike(spans: list[Span]) -> list[list[Span]]:
    groups: list[list[Span]] = []
    for span in spans:
        last = groups[-1] if groups else []
        if (
            last
            and span.length == last[0].length == 1
            and last[-1].end <= span.end <= last[0].end * 5 // 4 + 64
            and span.end * (len(last) + 1) <= MAX_GROUP_SLOTS
        ):
            last.append(span)
        else:
            groups.append([span])
    return groups


def _mask(cache: KvCache, spans: list[Span]) -> Tensor | None:
    width = spans[-1].end
    if spans[0].start == width - 1:
        return None
    positions = torch.tensor([range(span.start, span.end) for span in spans], device=cache.device)
    hidden = torch.arange(width, device=cache.device) > positions[:, None, :, None]
    return torch.zeros_like(hidden, dtype=cache.dtype).masked_fill_(hidden, -torch.inf)


def attend(plan: AttentionPlan, queries: Tensor, keys: Tensor, values: Tensor, kernels: Kernels) -> Tensor:
    """From [tokens, heads, head size] to [tokens, heads * head size]."""
    outputs = []
    for group in plan.groups:
        own = queries[group.rows]
        method = kernels.attend_decoding if own.shape[0] == group.slots.shape[0] else _attend_chunk
        outputs.append(method(own, keys, values, group.slots, group.mask))
    return (torch.cat(outputs) if outputs[1:] else outputs[0]).flatten(1)


def _attend_chunk(
    queries: Tensor, keys: Tensor, values: Tensor, slots: Tensor, mask: Tensor | None
) -> Tensor:
    sharing = queries.shape[1] // keys.shape[1]
    keys, values = (gather_context(each, slots).repeat_interleave(sharing, dim=1) for each in (keys, values))
    return scaled_dot_product_attention(queries.transpose(0, 1)[None], keys, values, mask)[0].transpose(0, 1)
