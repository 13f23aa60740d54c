"""Sentence embeddings, pooled and normalised as the model's sentence-transformers modules say."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from herder.core.errors import SetupError
from herder.core.prompt import TokenIds
from herder.worker.checkpoint import read_json

logger = logging.getLogger(__name__)

POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""In the order in which sentence-transformers joins them."""


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...]
    normalize: bool

    @classmethod
    def read(cls, folder: Path) -> "Pooling":
        modules = read_json(folder / "modules.json", list[dict[str, Any]])
        kinds = [str(module.get("type")).rpartition(".")[2] for module in modules]
        if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
            raise SetupError(
                f"The sentence-transformers modules {', '.join(kinds)} are not supported; "
                "Transformer, Pooling and an optional Normalize are"
            )
        config = read_json(folder / modules[1].get("path", "") / "config.json", dict[str, Any])
        modes = config.get("pooling_mode") or [
            mode for mode in POOLING_FLAGS if config.get(POOLING_FLAGS[mode])
        ]
        modes = [modes] if isinstance(modes, str) else modes
        if not modes or not set(modes) <= set(POOLING_FLAGS):
            raise SetupError(f"The pooling mode {modes} is not supported; {', '.join(POOLING_FLAGS)} are")
        if not config.get("include_prompt", True):
            logger.warning("include_prompt is not applied: a prompt that starts an input is pooled with it")
        return cls(tuple(modes), "Normalize" in kinds)

    def apply(self, states: Tensor) -> Tensor:
        vector = torch.cat([_pool(mode, states) for mode in self.modes])
        return torch.nn.functional.normalize(vector, dim=0) if self.normalize else vector


def _pool(mode: str, states: Tensor) -> Tensor:
    match mode:
        case "cls":
            return states[0]
        case "lasttoken":
            return states[-1]
        case "max":
            return states.amax(0)
        case "mean_sqrt_len_tokens":
            return states.sum(0).div(len(states) ** 0.5)
        case "weightedmean":
            weights = torch.arange(1, len(states) + 1).to(states)
            return weights @ states / weights.sum()
    return states.mean(0)


class Encoder:
    def __init__(self, model: Any, pooling: Pooling, dimensions: int | None) -> None:
        self._model = model
        self._pooling = pooling
        self._dimensions = dimensions
        self._padding = getattr(model.config, "pad_token_id", None) or 0

    def embed(self, inputs: list[TokenIds]) -> list[list[float]]:
        device = self._model.device
        rows = [torch.tensor(ids.tolist(), device=device) for ids in inputs]
        with torch.inference_mode():
            states = self._model(
                input_ids=pad_sequence(rows, batch_first=True, padding_value=self._padding),
                attention_mask=pad_sequence([torch.ones_like(row) for row in rows], batch_first=True),
            ).last_hidden_state.float()
            return [
                self._pooling.apply(row[: len(ids)])[: self._dimensions].tolist()
                for row, ids in zip(states, inputs, strict=True)
            ]
