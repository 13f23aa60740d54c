import subprocess
import sys

import pytest

from herder.core.errors import SetupError
from herder.media.families.registry import load_family
from tests.media.families.checkpoints import CHECKPOINTS, family, load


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
