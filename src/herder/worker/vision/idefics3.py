"""SmolVLM and Idefics3: an image is square tiles, each of which becomes a fixed number of tokens."""

import torch
from torch import Tensor

from herder.wire.batches import ReceivedItem
from herder.wire.tensors import rows
from herder.worker.vision.base import VisionFamily

MASK = "pixel_attention_mask"


class Idefics3(VisionFamily):
    modalities = ("image",)

    def measure(self, item: ReceivedItem) -> tuple[int, int]:
        config, shape = self.model.config.vision_config, item.encoder_input.shape
        side = config.image_size
        if shape[1:] != (config.num_channels, side, side):
            raise ValueError(
                f"its pixels have the shape {list(shape)}, not [tiles, {config.num_channels}, {side}, {side}]"
            )
        if (mask := item.side_tensors.get(MASK)) and mask.shape != (shape[0], side, side):
            raise ValueError(f"its {MASK} has the shape {list(mask.shape)}, not {[shape[0], side, side]}")
        return shape[0], self.model.model.image_seq_len

    def encode(self, item: ReceivedItem, pieces: range) -> Tensor:
        pixels = self._on_device(rows(item.encoder_input, pieces.start, pieces.stop))
        mask = item.side_tensors.get(MASK)
        shown = (
            self._on_device(rows(mask, pieces.start, pieces.stop)) if mask else torch.ones_like(pixels[:, 0])
        )
        patch = self.model.config.vision_config.patch_size
        patches = (shown != 0).unfold(1, patch, patch).unfold(2, patch, patch).any(dim=(-1, -2))
        # Not `get_image_features`, which takes a tile of zeros for padding and drops it.
        states = self.model.model.vision_model(pixel_values=pixels, patch_attention_mask=patches)
        embeddings: Tensor = self.model.model.connector(states.last_hidden_state)
        return embeddings[:, :, None]
