"""Qwen3-Omni beside the parts of its processor in `transformers`."""

import json

import numpy as np
import pytest

from herder.media.families.registry import load_family
from tests.media.checkpoints import OMNI_PREPROCESSOR
from tests.media.families.inputs import array, picture, sound

pytestmark = pytest.mark.slow

FILES = {"config.json": {"model_type": "qwen3_omni_moe"}, "preprocessor_config.json": OMNI_PREPROCESSOR}
OMNI = load_family({name: json.dumps(content).encode() for name, content in FILES.items()})


def test_an_image():
    from transformers import Qwen2VLImageProcessorPil

    expected = Qwen2VLImageProcessorPil(**OMNI_PREPROCESSOR)(picture(333, 210), return_tensors="np")

    features = OMNI.image(picture(333, 210), OMNI.options("image"))

    assert np.allclose(array(features.encoder_input.tensor("float32")), expected["pixel_values"], atol=1e-6)
    assert array(features.side_tensors["image_grid_thw"]).tolist() == expected["image_grid_thw"].tolist()


@pytest.mark.parametrize("samples", [3200, 16_000, 40_160])
def test_a_sound(samples):
    from transformers import WhisperFeatureExtractor
    from transformers.models.qwen3_omni_moe.processing_qwen3_omni_moe import _get_feat_extract_output_lengths

    options = {"sampling_rate": 16_000, "padding": True, "truncation": False, "return_tensors": "np"}
    expected = WhisperFeatureExtractor(feature_size=128)(sound(samples), **options)["input_features"]
    frames = expected.shape[-1]

    features = OMNI.audio(sound(samples), OMNI.options("audio"))

    assert np.allclose(array(features.encoder_input.tensor("float32"))[..., :frames], expected, atol=1e-3)
    assert features.expansion.body == (("<|audio_pad|>", _get_feat_extract_output_lengths(frames)),)
