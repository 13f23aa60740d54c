"""An image file as a viewer shows it: upright, opaque, and in 8-bit RGB."""

import io

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from herder.media.errors import BadMedia

Colour = tuple[int, int, int]

FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF")
"""Pillow reads many more, some of them by running other programs."""

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG_DEPTH_AT = 24
_ORDINARY_BYTES, _ORDINARY_PIXELS, _ORDINARY_SCANS = 8 * 2**20, 2**24, 32
_ORDINARY_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_JPEG_SCAN = b"\xff\xda"


def is_ordinary(data: bytes) -> bool:
    """Whether the header shows that decoding ends soon, so that it need not run where it can be stopped."""
    if len(data) > _ORDINARY_BYTES:
        return False
    try:
        image = Image.open(io.BytesIO(data), formats=_ORDINARY_FORMATS)
    except Exception:  # What is no image at all is refused as quickly.
        return not (data.startswith((b"II", b"MM")) or data.startswith(b"ftyp", 4))
    # A scan of a few bytes costs a pass over the whole picture.
    if image.info.get("progressive") and data.count(_JPEG_SCAN) > _ORDINARY_SCANS:
        return False
    return image.width * image.height <= _ORDINARY_PIXELS


def decode_image(data: bytes, max_pixels: int, background: Colour) -> Image.Image:
    """Of an animation, the first frame."""
    try:
        image = _open(data, max_pixels)
        image.load()
        turn = _turn(image)
        flat = _as_rgb(_with_png_key(image, data) if image.format == "PNG" else image, background)
    except BadMedia:
        raise
    except Exception as error:  # Pillow's readers fail in many ways.
        raise BadMedia(f"the file is damaged or cut off ({error})") from None
    return flat if turn is None else flat.transpose(turn)


def check_pixels(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise BadMedia(f"at {width}x{height}, it has over {max_pixels:,} pixels (--mm-max-pixels)")


def on_background(image: Image.Image, background: Colour) -> Image.Image:
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    flat = Image.new("RGB", image.size, background)
    flat.paste(layer, mask=layer)
    return flat


def _open(data: bytes, max_pixels: int) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        raise BadMedia("the file is not a readable JPEG, PNG, WebP, GIF, AVIF, BMP or TIFF image") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise BadMedia(f"it has over {max_pixels:,} pixels (--mm-max-pixels)") from None
    check_pixels(*image.size, max_pixels)
    if image.format == "PNG":
        # Loading skips the checksums of the pixel data. Verifying spends the file, so it is opened anew.
        image.verify()
        return Image.open(io.BytesIO(data), formats=("PNG",))
    return image


def _turn(image: Image.Image) -> Image.Transpose | None:
    try:
        return _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # Viewers show a photo whose metadata is damaged.
        return None


def _with_png_key(image: Image.Image, data: bytes) -> Image.Image:
    """Pillow scales pixels to 8 bits, but leaves the colour that stands for transparency as written."""
    key, depth = image.info.get("transparency"), data[_PNG_DEPTH_AT]
    if image.mode == "L" and isinstance(key, int) and key < 2**depth:
        image.info["transparency"] = key * 255 // (2**depth - 1)
    elif image.mode == "RGB" and isinstance(key, tuple) and depth == 16:
        image.info["transparency"] = tuple(value >> 8 for value in key)
    return image


def _as_rgb(image: Image.Image, background: Colour) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        return on_background(image, background)
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns nearly all of a 16-bit image white."""
    values = np.asarray(image)
    if image.mode == "F":
        levels = np.nan_to_num(values) * (255 if np.nanmax(values) <= 1 else 1) + 0.5
    else:
        levels = values >> 8
    gray = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
    if (key := image.info.get("transparency")) is not None:
        gray.putalpha(Image.fromarray(values != key))
    return gray
