"""SmolVLM and Idefics3: an image is square tiles, each of which becomes a fixed number of tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from herder.wire.batches import ReceivedItem
from herder.wire.tensors import rows
from herder.worker.media import Piece
from herder.worker.vision.base import VisionFamily

MASK = "pixel_attention_mask"


class Idefics3(VisionFamily):
    modalities = ("image",)

    def measure(self, item: ReceivedItem) -> tuple[int, int]:
        if item.bare:
            return len(item.ranges), self.model.model.image_seq_len
        config, shape = self.model.config.vision_config, item.encoder_input.shape
        side = config.image_size
        if shape[1:] != (config.num_channels, side, side):
            raise ValueError(
                f"its pixels have the shape {list(shape)}, not [tiles, {config.num_channels}, {side}, {side}]"
            )
        if (mask := item.side_tensors.get(MASK)) and mask.shape != (shape[0], side, side):
            raise ValueError(f"its {MASK} has the shape {list(mask.shape)}, not {[shape[0], side, side]}")
        return shape[0], self.model.model.image_seq_len

    def encode(self, pieces: Sequence[Piece]) -> Tensor:
        pixels, shown = (torch.cat(each) for each in zip(*map(self._tile, pieces), strict=True))
        patch = self.model.config.vision_config.patch_size
        patches = (shown != 0).unfold(1, patch, patch).unfold(2, patch, patch).any(dim=(-1, -2))
        # Not `get_image_features`, which takes a tile of zeros for padding and drops it.
        states = self.model.model.vision_model(pixel_values=pixels, patch_attention_mask=patches)
        embeddings: Tensor = self.model.model.connector(states.last_hidden_state)
        return embeddings.flatten(0, 1)[:, None]

    def _tile(self, piece: Piece) -> tuple[Tensor, Tensor]:
        """Its pixels, and which of them are not padding."""
        pixels = self._on_device(rows(piece.item.encoder_input, piece.index, piece.index + 1))
        if mask := piece.item.side_tensors.get(MASK):
            return pixels, self._on_device(rows(mask, piece.index, piece.index + 1))
        return pixels, torch.ones_like(pixels[:, 0])
