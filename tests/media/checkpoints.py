"""The small files of vision checkpoints, on the simulator's tokenizer."""

import json

from tokenizers import Tokenizer

from herder.sim.vocabulary import write_tokenizer
from tests.worker.vision_models import NORMALIZING, QWEN_TEMPLATE, QWEN_TOKENS

START, END, IMAGE, VIDEO = QWEN_TOKENS.values()
PATCHES = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2, **NORMALIZING}
OMNI_PREPROCESSOR = PATCHES | {"min_pixels": 56**2, "max_pixels": 3584**2, "feature_size": 128}


def write_qwen_omni(folder):
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([*QWEN_TOKENS.values(), "<|audio_start|>", "<|audio_pad|>", "<|audio_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_omni_moe", "thinker_config": {}}))
    (folder / "preprocessor_config.json").write_text(json.dumps(OMNI_PREPROCESSOR))
    return folder


def write_qwen_audio(folder):
    """A second of sound is 25 tokens."""
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen2_audio", "audio_config": {}}))
    return folder


def write_qwen(folder, template=QWEN_TEMPLATE, model_type="qwen3_vl"):
    """An image is one token for each 32x32 pixels, up to 256."""
    folder.mkdir(exist_ok=True)
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(QWEN_TOKENS.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    ids = {key: tokenizer.token_to_id(token) for key, token in QWEN_TOKENS.items()}
    files = {
        "config.json": {"model_type": model_type, "vision_config": {}, **ids},
        "preprocessor_config.json": PATCHES | {"size": {"shortest_edge": 32**2, "longest_edge": 256 * 32**2}},
        "video_preprocessor_config.json": PATCHES | {"size": {"shortest_edge": 32**2, "longest_edge": 2**20}},
    }
    for name, config in files.items():
        (folder / name).write_text(json.dumps(config))
    return folder
