"""Idefics3 and SmolVLM: a grid of tiles, then the whole image as one more."""

from PIL.Image import Image, Resampling

from herder.core.media import Tensor
from herder.media.families.base import Anchor, Expansion, Family, Features
from herder.media.families.checkpoint import Checkpoint, Config
from herder.media.families.options import Options
from herder.media.families.pixels import round_up, tiled
from herder.media.families.tensors import side_tensor
from herder.media.families.vision import HALF, Look, Size

_IMAGE, _FENCE, _GLOBAL = "<image>", "<fake_token_around_image>", "<global-img>"


def _tag(row: int, column: int) -> str:
    return f"<row_{row + 1}_col_{column + 1}>"


class Idefics3(Family):
    name = "SmolVLM and Idefics3"
    reserved = (_IMAGE, _FENCE, _GLOBAL, *(_tag(row, column) for row in range(6) for column in range(6)))

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.image
        self._look = Look(config, HALF, Resampling.LANCZOS)
        self._side = int(config.get("max_image_size", {}).get("longest_edge", 364))
        self._tokens = int(checkpoint.processor.get("image_seq_len") or self._tile_tokens(checkpoint.model))
        self.anchors = {"image": Anchor(_IMAGE, _IMAGE, _IMAGE)}
        self.defaults = {
            "image": self._look.defaults(
                longest_edge=config.get("size", {}).get("longest_edge", 4 * 364),
                do_image_splitting=config.get("do_image_splitting", True),
            )
        }

    def image(self, image: Image, options: Options) -> Features:
        side, resize = self._side, self._look.resize
        image = resize(image, _with_longest_edge(image.size, options.longest_edge or side))
        views, rows, columns = [], 0, 0
        if options.do_image_splitting and options.detail != "low" and max(image.size) > side:
            image = resize(image, _in_whole_tiles(image.size, side))
            views, rows, columns = [image], image.height // side, image.width // side
        pixels = tiled([*views, resize(image, (side, side))], side, self._look.scale(options))
        count = pixels.shape[0]
        return Features(
            encoder_input=pixels,
            expansion=self._expansion(rows, columns),
            flat=True,
            side_tensors={
                "pixel_attention_mask": Tensor("uint8", (count, side, side), b"\1" * (count * side * side)),
                "num_patches": side_tensor([count]),
            },
            cpu_keys=frozenset({"num_patches"}),
        )

    def _tile_tokens(self, model: Config) -> int:
        """The defaults are those of `transformers`, which may leave them out of the file."""
        patch = model.get("vision_config", {}).get("patch_size", 32)
        return int((self._side // patch) ** 2 / model.get("scale_factor", 2) ** 2)

    def _expansion(self, rows: int, columns: int) -> Expansion:
        body: list[tuple[str, int]] = []
        for row in range(rows):
            for column in range(columns):
                body += (_FENCE + _tag(row, column), 1), (_IMAGE, self._tokens)
            body.append(("\n" if row < rows - 1 else "\n\n", 1))
        return Expansion((*body, (_FENCE + _GLOBAL, 1), (_IMAGE, self._tokens), (_FENCE, 1)))


def _with_longest_edge(size: Size, edge: int) -> Size:
    """The other edge is made even."""
    aspect = size[0] / size[1]
    other = int(edge / aspect) if aspect >= 1 else int(edge * aspect)
    other = max(other + other % 2, 1)
    return (edge, other) if aspect >= 1 else (other, edge)


def _in_whole_tiles(size: Size, side: int) -> Size:
    aspect, edge = size[0] / size[1], round_up(max(size), side)
    if aspect >= 1:
        return edge, round_up(int(edge / aspect), side)
    return round_up(int(edge * aspect), side), edge
