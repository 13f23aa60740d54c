"""Prompts with random pixels, in two forms: vLLM's batches, and the keywords of `transformers`."""

from dataclasses import dataclass

import numpy as np
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from tests.worker.models import write_tokenizer
from tests.worker.vision_models import VisionReference

SEPARATOR = 7


@dataclass
class Item:
    modality: str
    hash: str
    pixels: np.ndarray
    sides: dict
    token: int
    pieces: int
    tokens: int

    @property
    def ids(self):
        return [SEPARATOR, *[self.token] * self.tokens] * self.pieces + [SEPARATOR]


def tensor(array):
    return pb.TensorData(shape=array.shape, dtype=array.dtype.name, inline=array.tobytes())


class Prompt:
    def __init__(self, *parts):
        """A part is an item, or a list of ids."""
        self.ids, self.placed = [], []
        for part in parts:
            if isinstance(part, Item):
                self.placed.append((len(self.ids), part))
            self.ids += getattr(part, "ids", part)

    def items(self, modality):
        return [item for _, item in self.placed if item.modality == modality]

    def batches(self):
        return [self._batch(modality) for modality in ("image", "video") if self.items(modality)]

    def arrays(self, modality):
        items = self.items(modality)
        sides = {name: np.concatenate([item.sides[name] for item in items]) for name in items[0].sides}
        return np.concatenate([item.pixels for item in items]), sides

    def _batch(self, modality):
        items, (pixels, sides) = self.items(modality), self.arrays(modality)
        flat = ["pixel_values", *(name for name in sides if name.endswith("mask"))]
        sides["sizes"] = np.array([len(item.pixels) for item in items])
        return pb.MultimodalInputs(
            modality=common.Modality.Value(modality.upper()),
            pixel_values=tensor(pixels),
            model_specific_tensors={name: tensor(array) for name, array in sides.items()},
            flat_keys=dict.fromkeys(flat, "sizes"),
            batched_keys=[name for name in sides if name not in flat],
            im_token_id=items[0].token,
            mm_hashes=[item.hash for item in items],
            mm_placeholders=[
                {"offset": offset, "length": len(item.ids)}
                for offset, item in self.placed
                if item.modality == modality
            ],
        )


class Tiny:
    """A checkpoint with a small vocabulary, the items that it takes, and the right answers."""

    def __init__(self, folder, write, **options):
        write_tokenizer(folder)
        self.folder = write(folder, folder, **options)
        self.reference = VisionReference(folder)
        self.config = self.reference.model.config
        self.gridded = self.config.model_type == "qwen3_vl"

    def image(self, rows, columns, seed=0):
        """The size counts tokens for Qwen3-VL, and tiles otherwise."""
        if self.gridded:
            return self._grid("image", 1, rows, columns, seed)
        mask = np.ones((rows * columns, 64, 64), "uint8")
        mask[-1, 40:] = 0
        pixels = _noise(seed, rows * columns, 3, 64, 64)
        name, sides = f"tiles-{rows}-{columns}-{seed}", {"pixel_attention_mask": mask}
        return Item("image", name, pixels, sides, self.config.image_token_id, rows * columns, 4)

    def video(self, pairs, rows, columns, seed=0):
        return self._grid("video", pairs, rows, columns, seed)

    def greedy(self, prompt, count=12):
        tensors = {}
        for modality, name in (("image", "pixel_values"), ("video", "pixel_values_videos")):
            if prompt.items(modality):
                pixels, sides = prompt.arrays(modality)
                tensors |= {name: pixels} | sides
        if not self.gridded:
            tensors = {name: array[None] for name, array in tensors.items()}
        return self.reference.greedy(prompt.ids, count, **tensors)

    def _grid(self, modality, pairs, rows, columns, seed):
        return Item(
            modality,
            f"{modality}-{pairs}-{rows}-{columns}-{seed}",
            _noise(seed, 4 * pairs * rows * columns, 1536),
            {f"{modality}_grid_thw": np.array([[pairs, 2 * rows, 2 * columns]])},
            getattr(self.config, f"{modality}_token_id"),
            pairs,
            rows * columns,
        )


def _noise(seed, *shape):
    return np.random.default_rng([seed, *shape]).uniform(-1, 1, shape).astype("float32")


def complete(worker, prompt, **options):
    return worker.complete(prompt.ids, batches=prompt.batches(), **options)


def tokens(worker, prompt, **options):
    return worker.tokens(prompt.ids, batches=prompt.batches(), **options)
