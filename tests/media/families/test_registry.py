import subprocess
import sys

import pytest

from herder.core.errors import SetupError
from herder.media.families.registry import load_family
from tests.media.families.checkpoints import CHECKPOINTS, family, load
from tests.media.families.inputs import picture


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"config.json": {"model_type": "llama"}},
        {"config.json": {"model_type": "deepseek_vl_v2", "architectures": ["DeepseekOCRForCausalLM"]}},
        {"config.json": {"model_type": "qwen2_vl"}, "preprocessor_config.json": {"do_resize": False}},
    ],
)
def test_what_is_not_known_has_no_family(files):
    assert load(files) is None


def test_sections_of_processor_config_come_before_separate_files():
    files = CHECKPOINTS["qwen3_vl"]
    sections = {
        "image_processor": files["preprocessor_config.json"],
        "video_processor": files["video_preprocessor_config.json"],
    }
    stale = {"max_pixels": 5000}
    merged = load(
        {
            "config.json": files["config.json"],
            "processor_config.json": sections,
            "preprocessor_config.json": stale,
        }
    )
    assert merged.defaults == family("qwen3_vl").defaults


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "llava", "gemma3"])
def test_a_vision_checkpoint_without_its_preprocessor_file_is_not_guessed_at(name):
    files = {file: config for file, config in CHECKPOINTS[name].items() if file != "preprocessor_config.json"}
    files["config.json"] = {"vision_config": {}} | files["config.json"]
    with pytest.raises(SetupError, match=r"no preprocessor_config\.json"):
        load(files)


def test_deepseek_needs_no_preprocessor_file():
    files = CHECKPOINTS["deepseek_vl2"]
    assert load(files | {"config.json": files["config.json"] | {"vision_config": {}}})


def test_smolvlm_without_its_processor_file_counts_a_tiles_tokens_as_the_model_does():
    tower = {"vision_config": {"image_size": 512, "patch_size": 16}, "scale_factor": 4}
    files = CHECKPOINTS["smolvlm"]
    bare = load(files | {"config.json": files["config.json"] | tower, "processor_config.json": {}})
    image, options = picture(90, 70), bare.options("image", {"detail": "low"})
    assert bare.image(image, options).expansion == family("smolvlm").image(image, options).expansion


def test_a_byte_order_mark_is_accepted():
    assert load_family({"config.json": b'\xef\xbb\xbf{"model_type": "gemma3"}\r\n'}).name == "Gemma 3"


@pytest.mark.parametrize("content", [b"{", b"[]", b'{"patch_size": "large"}', b'{"image_std": [0, 0, 0]}'])
def test_unusable_settings_are_a_setup_error(content):
    with pytest.raises(SetupError, match="preprocess"):
        load_family({"config.json": b'{"model_type": "qwen2_vl"}', "preprocessor_config.json": content})


@pytest.mark.slow
def test_libraries_are_imported_only_when_needed():
    script = """
import sys
from herder.media.families.registry import load_family
assert load_family({"config.json": b'{"model_type": "llama"}'}) is None
assert "PIL" not in sys.modules
from tests.media.families.checkpoints import CHECKPOINTS, family
assert all(map(family, CHECKPOINTS))
assert not {"torch", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
