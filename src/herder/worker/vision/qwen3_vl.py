"""Qwen3-VL: a grid of patches for an image, or for each pair of a clip's frames.

Positions have three axes (M-RoPE), and the outputs of some of the encoder's layers are added to those of the
decoder's first layers (DeepStack).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from herder.wire import tensors
from herder.wire.batches import ReceivedItem
from herder.worker.media import Piece, Positions
from herder.worker.vision.base import VisionFamily


class Qwen3Vl(VisionFamily):
    modalities = ("image", "video")

    def measure(self, item: ReceivedItem) -> tuple[int, int]:
        config = self.model.config.vision_config
        grid = frames, height, width = _grid(item)
        merge = config.spatial_merge_size
        if min(grid) < 1 or height % merge or width % merge or (item.modality == "image" and frames > 1):
            raise ValueError(
                f"its grid {list(grid)} is not one of whole {merge} by {merge} groups of patches"
            )
        expected = (
            frames * height * width,
            config.in_channels * config.temporal_patch_size * config.patch_size**2,
        )
        if not item.bare and item.encoder_input.shape != expected:
            raise ValueError(
                f"its pixels have the shape {list(item.encoder_input.shape)}, "
                f"and its grid needs {list(expected)}"
            )
        return frames, height * width // merge**2

    def encode(self, pieces: Sequence[Piece]) -> Tensor:
        patches, grids = [], []
        for piece in pieces:
            _, height, width = _grid(piece.item)
            first = piece.index * height * width
            patches.append(
                self._on_device(tensors.rows(piece.item.encoder_input, first, first + height * width))
            )
            grids.append([1, height, width])
        grid = torch.tensor(grids, device=self.model.device)
        output = self.model.model.visual(torch.cat(patches), grid_thw=grid)
        return torch.stack([output.pooler_output, *output.deepstack_features], dim=1)

    @property
    def embedding_shape(self) -> tuple[int, int]:
        config = self.model.config.vision_config
        return 1 + len(config.deepstack_visual_indexes), config.out_hidden_size

    def positions(self, items: Sequence[ReceivedItem], length: int) -> Positions:
        """A grid takes up as many positions as its longer side, and text goes on from there."""
        merge = self.model.config.vision_config.spatial_merge_size
        parts, done, position = [], 0, 0
        for item in items:
            _, height, width = _grid(item)
            cells = np.indices((1, height // merge, width // merge)).reshape(3, -1)
            for run in item.ranges:
                parts.append(_text(position, run.offset - done))
                position += run.offset - done
                parts.append(cells + position)
                position += max(height, width) // merge
                done = run.offset + run.length
        return np.concatenate([*parts, _text(position, length - done)], axis=1)

    def decoder_inputs(self, embeddings: Tensor, rows: Tensor, length: int) -> dict[str, Any]:
        mask = rows.new_zeros(length, dtype=torch.bool).index_fill_(0, rows, True)
        return {"visual_pos_masks": mask[None], "deepstack_visual_embeds": embeddings.unbind(1)[1:]}


def _text(first: int, count: int) -> Positions:
    return np.broadcast_to(np.arange(first, first + count), (3, count))


def _grid(item: ReceivedItem) -> tuple[int, int, int]:
    name = f"{item.modality}_grid_thw"
    grid = item.side_tensors.get(name)
    if grid is None or grid.shape != (1, 3) or "float" in grid.dtype:
        raise ValueError(f"it has no {name} of three integers")
    frames, height, width = tensors.to_array(grid)[0].tolist()
    return frames, height, width
