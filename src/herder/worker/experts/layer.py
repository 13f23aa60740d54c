"""A layer's mixture of experts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import linear

if TYPE_CHECKING:
    from herder.worker.experts.routers import Router


@dataclass(frozen=True)
class Experts:
    """Those of one layer that this rank holds."""

    held: Sequence[Callable[[Tensor], Tensor]]

    def __call__(self, states: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Each token's weighted sum over its row of `ids`, which index `held` or are `NO_EXPERT`."""
        choices = ids.flatten()
        # `NO_EXPERT` is -1, so its choices sort first.
        counts = (choices + 1).bincount(minlength=len(self.held) + 1).tolist()
        _, *groups = choices.argsort(stable=True).split(counts)
        output, shares = torch.zeros_like(states), weights.reshape(-1, 1)
        for expert, chosen in zip(self.held, groups, strict=True):
            if len(chosen):
                rows = chosen // ids.shape[1]
                output.index_add_(0, rows, expert(states[rows]).mul_(shares[chosen]))
        return output


@dataclass(frozen=True)
class Mixture:
    gate: Tensor
    top_k: int
    normalize: bool
    experts: Experts
    router: "Router"

    def __call__(self, states: Tensor) -> Tensor:
        weights, ids = linear(states, self.gate).softmax(-1, dtype=torch.float32).topk(self.top_k)
        if self.normalize:
            weights /= weights.sum(-1, keepdim=True)
        return self.router.route(states, ids, weights.to(states.dtype), self.experts)
