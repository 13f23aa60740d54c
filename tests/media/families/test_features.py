import math
import pickle

import numpy as np
import pytest

from herder.core.errors import InvalidRequest, Unsupported
from herder.media.families.tensors import cast
from tests.media.families.cases import Case, features_of
from tests.media.families.checkpoints import CHECKPOINTS, family
from tests.media.families.inputs import array, encode, picture, sound

SEEING = [name for name in CHECKPOINTS if "image" in family(name).modalities]
SMALL = [Case(name, "image", (90, 70), {"detail": "low"}) for name in SEEING] + [
    Case("qwen3_vl", "video", (64, 64, 5, 2)),
    Case("qwen2_audio", "audio", (9000,)),
    Case("qwen3_asr", "audio", (9000,)),
]


@pytest.mark.parametrize("case", SMALL, ids=lambda case: f"{case.checkpoint}-{case.modality}")
def test_features_survive_pickling_and_keep_the_contract(case):
    subject = pickle.loads(pickle.dumps(family(case.checkpoint)))
    original = features_of(case)
    features = pickle.loads(pickle.dumps(original))
    for dtype, width in ("float32", 4), ("float16", 2), ("bfloat16", 2):
        tensor = features.encoder_input.tensor(dtype)
        assert tensor.shape == features.encoder_input.shape
        assert len(tensor.data) == width * math.prod(tensor.shape)
    single = array(original.encoder_input.tensor("float32"))
    assert np.array_equal(array(features.encoder_input.tensor("float16")), single.astype(np.float16))
    assert features.flat or features.encoder_input.shape[0] == 1
    assert features.cpu_keys <= features.side_tensors.keys()
    assert abs(len(pickle.dumps(features)) - features.nbytes) < 2000

    ids, reserved = features.expansion.token_ids(encode), encode("".join(subject.reserved))
    anchor = subject.anchors[case.modality]
    assert {ids[0], ids[-1], *encode(anchor.text), *encode(anchor.placeholder)} <= set(reserved)
    assert encode(anchor.placeholder)[0] in ids


@pytest.mark.parametrize("checkpoint", ["qwen2_vl", "llava"])
def test_uint8_is_the_pixels_before_normalizing(checkpoint):
    subject = family(checkpoint)
    options = subject.options("image")
    pixels = subject.image(picture(700, 500), options).encoder_input
    raw, floats = (
        array(pixels.tensor(dtype)).reshape(pixels.shape[0], 3, -1) for dtype in ("uint8", "float32")
    )
    mean, std = np.array([options.image_mean, options.image_std])[:, :, None]
    assert np.abs((raw / 255 - mean) / std - floats).max() < 1e-5


def test_an_override_that_a_normalizing_worker_would_lose_is_refused():
    pixels = features_of(Case("qwen3_vl", "image", (64, 64), {"image_std": 0.25})).encoder_input
    with pytest.raises(Unsupported, match="image_std"):
        pixels.tensor("uint8")


@pytest.mark.parametrize("case", [Case("phi4", "image", (64, 64)), Case("qwen3_asr", "audio", (9000,))])
def test_floats_are_never_cut_down_to_bytes(case):
    with pytest.raises(Unsupported, match="uint8"):
        features_of(case).encoder_input.tensor("uint8")


def test_bfloat16_ties_go_to_even():
    bits = np.array([0x3F808000, 0x3F818000, 0x3F808001, 0xBF817FFF], np.uint32)
    assert cast(bits.view(np.float32), "bfloat16").tolist() == [0x3F80, 0x3F82, 0x3F81, 0xBF81]


@pytest.mark.parametrize("size", [(6000, 1), (1, 6000)])
@pytest.mark.parametrize("checkpoint", SEEING)
def test_a_sliver_is_served_or_a_bad_request(checkpoint, size):
    case = Case(checkpoint, "image", size)
    if checkpoint in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "glm4v", "llava", "llava_padded", "phi4"):
        with pytest.raises(InvalidRequest, match="6000"):
            features_of(case)
    else:
        assert min(features_of(case).encoder_input.shape) > 0


@pytest.mark.parametrize(
    ("checkpoint", "samples", "cause"),
    [
        ("qwen2_audio", sound(480_001), "to 30 s"),
        ("qwen2_audio", sound(320), "lasts 0.020 s"),
        ("qwen3_asr", sound(0), "lasts 0.000 s"),
        ("qwen3_asr", sound(900) * np.nan, "not finite"),
    ],
)
def test_unusable_audio_is_refused_not_cut(checkpoint, samples, cause):
    subject = family(checkpoint)
    with pytest.raises(InvalidRequest, match=cause):
        subject.audio(samples, subject.options("audio"))
