"""GLM-4.1V and GLM-4.5V."""

from PIL.Image import Image

from herder.media.families.base import Anchor, Family, Features
from herder.media.families.checkpoint import Checkpoint
from herder.media.families.merged_patches import Patcher, pixel_bounds
from herder.media.families.options import Options
from herder.media.families.vision import CLIP

_START, _IMAGE, _END = "<|begin_of_image|>", "<|image|>", "<|end_of_image|>"


class Glm4V(Family):
    """The pixel bounds count an image once for each frame of a temporal patch."""

    name = "GLM-4V"
    reserved = (_START, _IMAGE, _END, "<|begin_of_video|>", "<|video|>", "<|end_of_video|>")

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._images = Patcher(checkpoint.image, CLIP, patch=14)
        self.anchors = {"image": Anchor(_IMAGE, _IMAGE, _START + _IMAGE + _END)}
        self.defaults = {
            "image": self._images.look.defaults(**pixel_bounds(checkpoint.image, 112**2, 15_000 * 28**2))
        }

    def image(self, image: Image, options: Options) -> Features:
        source = self._images.at_least_one_token(image.size)
        size = self._images.fit(source, options, frames=self._images.depth)
        return self._images.image(image, size, options, _IMAGE)
