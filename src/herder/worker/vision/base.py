"""What the engine needs of a family of vision models."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from herder.core import media
from herder.core.media import Modality
from herder.wire.batches import ReceivedItem
from herder.wire.tensors import to_array
from herder.worker.media import Positions


class VisionFamily(ABC):
    """An item consists of pieces, such as tiles or pairs of frames, that are encoded independently of each
    other. Each piece fills one of the item's placeholder `ranges`."""

    modalities: ClassVar[tuple[Modality, ...]]

    def __init__(self, model: Any) -> None:
        self.model = model

    @abstractmethod
    def measure(self, item: ReceivedItem) -> tuple[int, int]:
        """The number of pieces and the tokens in each. Raises `ValueError` if the tensors do not fit."""

    @abstractmethod
    def encode(self, item: ReceivedItem, pieces: range) -> Tensor:
        """[pieces, tokens, levels, hidden size]. Level 0 takes the place of the tokens' own embeddings."""

    def positions(self, items: Sequence[ReceivedItem], length: int) -> Positions | None:
        """For `PromptMedia`."""
        return None

    def decoder_inputs(self, embeddings: Tensor, rows: Tensor, length: int) -> dict[str, Any]:
        """Further arguments for a decoder whose `rows`, of `length`, hold these embeddings."""
        return {}

    def _on_device(self, tensor: media.Tensor) -> Tensor:
        return torch.tensor(to_array(tensor)).to(self.model.device, self.model.dtype)
