"""Every value, against what transformers computes without torchvision."""

import math
import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from herder.media.families.registry import FILES, load_family
from tests.media.families.cases import CASES, Case, ours, tolerance
from tests.media.families.checkpoints import family
from tests.media.families.inputs import array, picture

pytestmark = pytest.mark.slow

WITH_PILLOW = [
    "qwen2_vl",
    "qwen3_vl",
    "smolvlm",
    "llava",
    "llava_padded",
    "llava_next",
    "pixtral",
    "gemma3",
    "glm4v",
]


@pytest.mark.parametrize("checkpoint", WITH_PILLOW)
def test_images_of_random_sizes_equal_the_pillow_backends(checkpoint):
    from tests.media.families.reference import image_processor

    processor, sizes = image_processor(checkpoint, "Pil"), random.Random(checkpoint)
    for _ in range(3 if checkpoint == "smolvlm" else 12):
        size = tuple(round(math.exp(sizes.uniform(2.5, 7.3))) for _ in range(2))
        expected = processor([picture(*size)], return_tensors="np")["pixel_values"]
        actual = ours(Case(checkpoint, "image", size)).values
        assert actual.shape == expected.shape[checkpoint == "smolvlm" :], size
        assert np.abs(actual - expected).max() < 1e-5, size


@pytest.mark.parametrize(
    "case", [case for case in CASES if case.modality == "audio"], ids=lambda case: case.name
)
def test_sounds_equal_the_processors(case):
    from tests.media.families.reference import theirs

    expected, actual = theirs(case), ours(case)
    assert actual.ids == expected.ids
    assert np.abs(actual.values - expected.values).max() <= tolerance(case)


@pytest.mark.parametrize("size", [(900, 500), (300, 1100)])
def test_smolvlm_from_its_own_files_gives_its_processors_ids(size):
    import transformers
    from huggingface_hub import snapshot_download

    folder = Path(
        snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=["*.json", "*.txt"])
    )
    subject = load_family({name: (folder / name).read_bytes() for name in FILES if (folder / name).exists()})
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    images = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
    expected = transformers.Idefics3Processor(images, tokenizer, image_seq_len=64)(
        text="User:\n<image>\nWhat is it?", images=[picture(*size)], return_tensors="np"
    )
    features = subject.image(picture(*size), subject.options("image"))
    ids = features.expansion.token_ids(tokenizer.encode)
    assert [*tokenizer.encode("User:\n"), *ids, *tokenizer.encode("\nWhat is it?")] == list(
        expected["input_ids"][0]
    )
    assert np.abs(array(features.encoder_input.tensor("float32")) - expected["pixel_values"][0]).max() < 1e-5
    assert all(len(tokenizer.encode(text)) == 1 for text in subject.reserved)


@pytest.mark.parametrize("portrait", [False, True])
def test_phi3_v_follows_its_published_recipe(portrait):
    """transformers has no processor for it, so this is the recipe worked through for one size."""
    import torch

    source = picture(800, 500)
    canvas = Image.new("RGB", (1344, 1008), "white")
    canvas.paste(source.resize((1344, 840), Image.Resampling.BILINEAR), (0, 84))
    if portrait:
        source, canvas = (image.transpose(Image.Transpose.TRANSPOSE) for image in (source, canvas))
    subject = family("phi3_v")
    options = subject.options("image")
    whole = torch.tensor((np.asarray(canvas) / 255 - options.image_mean) / options.image_std).permute(2, 0, 1)
    overview = torch.nn.functional.interpolate(whole[None], size=(336, 336), mode="bicubic")[0]
    tiles = [tile for row in whole.split(336, 1) for tile in row.split(336, 2)]
    expected = torch.stack([overview, *tiles, *[torch.zeros_like(overview)] * 4])[None].numpy()

    features = subject.image(source, options)
    assert np.abs(array(features.encoder_input.tensor("float32")) - expected).max() < 1e-4
    assert array(features.side_tensors["image_sizes"]).tolist() == [[canvas.height, canvas.width]]
    assert features.expansion.body == (("<|image|>", 1933 if portrait else 1921),)


def test_bfloat16_is_rounded_as_by_torch():
    import torch

    subject = family("qwen2_vl")
    pixels = subject.image(picture(640, 480), subject.options("image")).encoder_input
    expected = torch.tensor(array(pixels.tensor("float32"))).bfloat16().view(torch.int16).numpy()
    assert bytes(pixels.tensor("bfloat16").data) == expected.tobytes()
