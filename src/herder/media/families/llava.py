"""LLaVA 1.5: the middle square of an image, or all of it where the checkpoint pads."""

from PIL.Image import Image

from herder.media.families.base import Anchor, Expansion, Family, Features
from herder.media.families.checkpoint import Checkpoint, Config
from herder.media.families.options import Options
from herder.media.families.pixels import whole
from herder.media.families.pixtral import Pixtral
from herder.media.families.vision import CLIP, Look, centred, mean_colour

IMAGE = "<image>"


def load(checkpoint: Checkpoint) -> Family:
    """Pixtral's checkpoints call themselves LLaVA too."""
    is_pixtral = checkpoint.model.get("vision_config", {}).get("model_type") == "pixtral"
    return Pixtral(checkpoint) if is_pixtral else Llava(checkpoint)


class Tower:
    """The square that a CLIP or SigLIP encoder reads, and the tokens that it makes of one."""

    def __init__(self, model: Config) -> None:
        vision = model.get("vision_config", {})
        self.side = int(vision.get("image_size", 336))
        self.patches_across = self.side // int(vision.get("patch_size", 14))
        has_class_token = vision.get("model_type", "clip_vision_model") == "clip_vision_model"
        drops_first = model.get("vision_feature_select_strategy", "default") == "default"
        self.tokens: int = self.patches_across**2 + has_class_token - drops_first


class Llava(Family):
    name = "LLaVA"
    reserved = (IMAGE,)

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.image
        self._look = Look(config, CLIP)
        self._tower = Tower(checkpoint.model)
        size = config.get("size", self._tower.side)
        # None: the image is stretched to the square.
        self._shortest_edge: int | None = size if isinstance(size, int) else size.get("shortest_edge")
        self._pads = config.get("do_pad", False) and "Llava" in config.get("image_processor_type", "")
        self.anchors = {"image": Anchor(IMAGE, IMAGE, IMAGE + "\n")}
        self.defaults = {"image": self._look.defaults()}

    def image(self, image: Image, options: Options) -> Features:
        side = self._tower.side
        if self._pads:
            image = centred(image, (max(image.size), max(image.size)), mean_colour(options))
        width = height = side
        if edge := self._shortest_edge:
            width, height = (int(edge * length / min(image.size)) for length in image.size)
        left, top = (width - side) // 2, (height - side) // 2
        square = self._look.resize(image, (width, height)).crop((left, top, left + side, top + side))
        return Features(
            encoder_input=whole(square, self._look.scale(options)),
            expansion=Expansion(((IMAGE, self._tower.tokens),)),
        )
