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
from herder.worker.media import Piece, Positions


class VisionFamily(ABC):
    modalities: ClassVar[tuple[Modality, ...]]

    def __init__(self, model: Any) -> None:
        self.model = model

    @abstractmethod
    def measure(self, item: ReceivedItem) -> tuple[int, int]:
        """The number of pieces and the tokens in each. Raises `ValueError` if the tensors do not fit."""

    @abstractmethod
    def encode(self, pieces: Sequence[Piece]) -> Tensor:
        """[tokens, levels, hidden size], piece after piece. Level 0 replaces the tokens' own embeddings."""

    @property
    def embedding_shape(self) -> tuple[int, int]:
        """Levels and hidden size."""
        return 1, self.model.config.get_text_config().hidden_size

    def positions(self, items: Sequence[ReceivedItem], length: int) -> Positions | None:
        """For `PromptMedia`."""
        return None

    def decoder_inputs(self, embeddings: Tensor, rows: Tensor, length: int) -> dict[str, Any]:
        """Further arguments for a decoder whose `rows`, of `length`, hold these embeddings."""
        return {}

    def _on_device(self, tensor: media.Tensor) -> Tensor:
        return torch.tensor(to_array(tensor)).to(self.model.device, self.model.dtype)
