"""How tokens reach their experts. All ranks make the same calls in the same order, tokens or none."""

from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from herder.worker.experts.layer import Experts
from herder.worker.kernels.reference import NO_EXPERT, Kernels

if TYPE_CHECKING:
    from herder.worker.experts.peers import Peers

DISPATCH_TOKENS = 256
"""The most that a rank sends in one exchange, which bounds what a rank with popular experts receives."""


class Router:
    """As it stands, for a rank that holds all the experts."""

    def __init__(self, experts: int) -> None:
        self.held = range(experts)

    def counters(self) -> dict[str, int]:
        return {"experts_held": len(self.held)} if self.held else {}

    def begin_step(self, tokens: int) -> None:
        pass

    def route(self, states: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
        """Each token's weighted sum over its row of `ids`, which number all the model's experts."""
        return experts(states, ids, weights)


class SpreadRouter(Router):
    """Each rank holds an equal run of the experts."""

    def __init__(self, experts: int, peers: "Peers", kernels: Kernels) -> None:
        share = experts // peers.size
        self.held = range(peers.rank * share, (peers.rank + 1) * share)
        self._peers = peers
        self._kernels = kernels
        self._longest = 0
        """The most tokens that any rank has in this step."""

    def counters(self) -> dict[str, int]:
        return super().counters() | self._peers.steps

    def begin_step(self, tokens: int) -> None:
        self._longest = max(self._peers.meet(tokens))


class AllGatherRouter(SpreadRouter):
    """Every rank gets every token, adds up what its own experts give, and the sums are scattered back."""

    def route(self, states: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
        local = self._kernels.localize_experts(self._gather(ids, NO_EXPERT), self.held)
        sums = experts(self._gather(states, 0), local, self._gather(weights, 0))
        output = states.new_empty(self._longest, states.shape[1])
        dist.reduce_scatter(output, list(sums.split(self._longest)))
        return output[: len(states)]

    def _gather(self, rows: Tensor, padding: int) -> Tensor:
        padded = torch.nn.functional.pad(rows, (0, 0, 0, self._longest - len(rows)), value=padding)
        gathered = rows.new_empty(self._peers.size * self._longest, rows.shape[1])
        dist.all_gather(list(gathered.split(self._longest)), padded)
        return gathered


class AllToAllRouter(SpreadRouter):
    """A token goes only to the ranks of the experts that it chose, once for each."""

    def route(self, states: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
        chunks = [slice(first, first + DISPATCH_TOKENS) for first in range(0, self._longest, DISPATCH_TOKENS)]
        return torch.cat([self._dispatch(states[rows], ids[rows], weights[rows], experts) for rows in chunks])

    def _dispatch(self, states: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> Tensor:
        choices, order = ids.flatten().sort(stable=True)
        rows, size = order // ids.shape[1], self._peers.size
        counts = (choices // len(self.held)).bincount(minlength=size)
        sent, received = counts.tolist(), _exchange(counts, [1] * size, [1] * size).tolist()
        arrived = _exchange(states[rows], sent, received)
        local = self._kernels.localize_experts(_exchange(choices, sent, received), self.held)
        results = experts(arrived, local[:, None], arrived.new_ones(len(arrived), 1))
        returned = _exchange(results, received, sent).mul_(weights.flatten()[order, None])
        return torch.zeros_like(states).index_add_(0, rows, returned)


def _exchange(rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
    output = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(output, rows, received, sent)
    return output


def choose_router(experts: int, strategy: str, peers: "Peers | None", kernels: Kernels) -> Router:
    if peers is None:
        return Router(experts)
    return {"allgather": AllGatherRouter, "alltoall": AllToAllRouter}[strategy](experts, peers, kernels)
