import json
import struct
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageDraw

from herder.media.decoding.images import decode_image, is_ordinary
from herder.media.errors import BadMedia
from tests.media.samples import BLACK, BLUE, GREEN, RED, WHITE, png, saved

PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8))
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "BMP", "TIFF")


def decode(data, max_pixels=10**8, background=WHITE):
    image = decode_image(data, max_pixels, background)
    assert image.mode == "RGB"
    return image


def near(pixel, colour):
    return np.abs(np.subtract(pixel, colour, dtype=int)).max() <= 8


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
def test_a_photo_is_turned_upright_once(format):  # Field case 33
    image, exif = Image.new("RGB", (96, 48), WHITE), Image.Exif()
    image.paste(BLUE, (0, 0, 32, 16))
    exif[ExifTags.Base.Orientation] = 8
    upright = decode(saved(image, format, exif=exif))
    assert upright.size == (48, 96)
    assert near(upright.getpixel((4, 90)), BLUE)
    assert near(upright.getpixel((4, 4)), WHITE)


def test_damaged_metadata_does_not_cost_the_photo():
    assert decode(saved(PHOTO, "JPEG", exif=b"Exif\0\0nonsense")).size == PHOTO.size


@pytest.mark.parametrize("number", range(9))
def test_the_exif_set_shows_one_picture(shared_data, number):
    def thumbnail(number):
        image = decode((shared_data / f"images/exif/Landscape_{number}.jpg").read_bytes())
        assert image.width > image.height
        return np.asarray(image.resize((60, 40)), int)

    # Each has its own number written in the middle. Any wrong turn differs by over 30.
    assert np.abs(thumbnail(number) - thumbnail(1)).mean() < 3


@pytest.mark.parametrize("format", ["PNG", "WEBP", "GIF", "AVIF", "TIFF"])
def test_black_writing_on_transparency_stays_visible(format):  # Field case 34
    image = Image.new("RGBA", (64, 64), (0, 0, 0, 0))
    ImageDraw.Draw(image).rectangle((24, 8, 40, 56), (0, 0, 0, 255))
    flat = decode(saved(image, format))
    assert near(flat.getpixel((32, 32)), BLACK)
    assert near(flat.getpixel((2, 2)), WHITE)
    assert near(decode(saved(image, format), background=GREEN).getpixel((2, 2)), GREEN)


@pytest.mark.parametrize(
    ("image", "format", "colour"),
    [
        (Image.new("RGBA", (8, 8), (0, 0, 0, 128)), "PNG", (127, 127, 127)),
        (Image.new("LA", (8, 8), (0, 64)), "PNG", (191, 191, 191)),
        (Image.new("I;16", (8, 8), 0x4040), "PNG", (64, 64, 64)),
        (Image.new("I;16B", (8, 8), 0x4000), "TIFF", (64, 64, 64)),
        (Image.new("F", (8, 8), 0.25), "TIFF", (64, 64, 64)),
        (Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", RED),
        (Image.new("RGB", (8, 8), BLUE).convert("P"), "PNG", BLUE),
        (Image.new("1", (8, 8), 1), "BMP", WHITE),
    ],
)
def test_every_mode_keeps_its_colour(image, format, colour):
    assert near(decode(saved(image, format)).getpixel((4, 4)), colour)


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "MPO"])
def test_an_animation_gives_its_first_frame(format):
    first, second = Image.new("RGB", (8, 8), RED), Image.new("RGB", (8, 8), BLUE)
    assert near(decode(saved(first, format, save_all=True, append_images=[second])).getpixel((4, 4)), RED)


def test_pngsuite_gives_its_reference_pixels(shared_data):
    folder, checked = shared_data / "images/pngsuite", 0
    with tarfile.open(folder / "reference-pixels.tar.xz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            name = Path(member.name).stem
            if not (folder / f"{name}.png").exists():
                continue
            data = (folder / f"{name}.png").read_bytes()
            pixels = np.reshape(json.load(archive.extractfile(member)), (-1, 4)) / (
                257 if data[24] == 16 else 1
            )
            alpha = pixels[:, 3:] / 255
            expected = pixels[:, :3] * alpha + np.multiply(GREEN, 1 - alpha)
            assert np.abs(np.reshape(decode(data, background=GREEN), (-1, 3)) - expected).max() <= 2, name
            checked += 1
    assert checked == len(list(folder.glob("*.png"))) > 150


def test_a_png_with_a_wrong_checksum_is_refused():
    data = png()
    with pytest.raises(BadMedia, match="damaged"):
        decode(data[:-16] + bytes(4) + data[-12:])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("share", [0.01, 0.5, 0.9])
def test_a_cut_off_file_is_refused(format, share):
    data = saved(PHOTO, format)
    with pytest.raises(BadMedia):
        decode(data[: int(len(data) * share)])


@pytest.mark.parametrize("format", ["EPS", "ICO", "PPM", "TGA"])
def test_other_formats_are_not_opened(format):
    with pytest.raises(BadMedia, match="not a readable JPEG"):
        decode(saved(PHOTO, format))


@pytest.mark.parametrize("side", [9000, 60_000])
def test_the_pixel_limit_is_checked_on_the_header(side):
    data = png()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    with pytest.raises(BadMedia, match="over 1,000,000 pixels"):
        decode(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:], max_pixels=10**6)


@pytest.mark.filterwarnings("ignore")
@given(
    st.sampled_from([saved(PHOTO, each) for each in FORMATS[:4]]), st.integers(0, 400), st.binary(max_size=8)
)
def test_a_damaged_file_is_decoded_or_refused(data, place, noise):
    try:
        image = decode(data[:place] + noise + data[place + len(noise) :], max_pixels=10**6)
    except BadMedia:
        return
    assert image.width * image.height <= 10**6


def test_only_what_surely_ends_soon_is_ordinary():
    picture = Image.new("RGB", (64, 64))
    progressive = saved(picture, "JPEG", progressive=True)
    last_scan = progressive[progressive.rindex(b"\xff\xda") : -2]
    usual = [saved(picture, format) for format in ("JPEG", "PNG", "WEBP", "GIF", "BMP")]
    assert all(map(is_ordinary, [*usual, progressive, b"no image"]))
    assert not is_ordinary(progressive[:-2] + last_scan * 100 + progressive[-2:])
    assert not is_ordinary(usual[0] + bytes(2**23))
    assert not is_ordinary(saved(Image.new("1", (5000, 4000))))
    assert not any(is_ordinary(saved(picture, format)) for format in ("AVIF", "TIFF"))
