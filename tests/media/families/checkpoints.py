"""Each family's settings, in the files and under the names that its published checkpoints use."""

import json

from herder.media.families.registry import load_family

HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_QWEN2 = {"min_pixels": 3136, "max_pixels": 12_845_056, "patch_size": 14, "merge_size": 2}
_QWEN3 = {**HALF, "patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
_CLIP_336 = {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}, "resample": 3}
_CLIP_TOWER = {"model_type": "clip_vision_model", "image_size": 336, "patch_size": 14}
_WHISPER = {"feature_size": 128, "chunk_length": 30, "hop_length": 160, "n_fft": 400, "sampling_rate": 16_000}


def _checkpoint(model_type, preprocessor, *, model=None, video=None, processor=None):
    files = {
        "config.json": {"model_type": model_type, **(model or {})},
        "preprocessor_config.json": preprocessor,
        "video_preprocessor_config.json": video,
        "processor_config.json": processor,
    }
    return {name: config for name, config in files.items() if config is not None}


CHECKPOINTS = {
    "qwen2_vl": _checkpoint("qwen2_vl", _QWEN2),
    "qwen2_5_vl": _checkpoint("qwen2_5_vl", _QWEN2),
    "qwen3_vl": _checkpoint(
        "qwen3_vl",
        {**_QWEN3, "size": {"shortest_edge": 65_536, "longest_edge": 16_777_216}},
        video={**_QWEN3, "size": {"shortest_edge": 4096, "longest_edge": 25_165_824}},
    ),
    "smolvlm": _checkpoint(
        "idefics3",
        {**HALF, "max_image_size": {"longest_edge": 512}, "size": {"longest_edge": 2048}, "resample": 1},
        processor={"image_seq_len": 64},
    ),
    "llava": _checkpoint("llava", _CLIP_336, model={"vision_config": _CLIP_TOWER}),
    "llava_padded": _checkpoint(
        "llava",
        {**_CLIP_336, "do_pad": True, "image_processor_type": "LlavaImageProcessor"},
        model={"vision_config": _CLIP_TOWER},
    ),
    "llava_next": _checkpoint("llava_next", _CLIP_336, model={"vision_config": _CLIP_TOWER}),
    "llama4": _checkpoint("llama4", {**HALF, "size": {"height": 336, "width": 336}, "max_patches": 16}),
    "phi3_v": _checkpoint("phi3_v", {"num_crops": 16}),
    "phi4": _checkpoint("phi4mm", {"dynamic_hd": 36}),
    "pixtral": _checkpoint(
        "llava", {"size": {"longest_edge": 1024}}, model={"vision_config": {"model_type": "pixtral"}}
    ),
    "mistral3": _checkpoint(
        "mistral3",
        {"size": {"longest_edge": 1540}},
        model={"spatial_merge_size": 2, "vision_config": {"model_type": "pixtral", "patch_size": 14}},
    ),
    "kimi_k25": _checkpoint(
        "kimi_k25", {"media_proc_cfg": {**HALF, "in_patch_limit": 16_384, "patch_limit_on_one_side": 512}}
    ),
    "gemma3": _checkpoint("gemma3", {**HALF, "size": {"height": 896, "width": 896}, "do_pan_and_scan": None}),
    "deepseek_vl2": _checkpoint(
        "deepseek_vl_v2",
        None,
        processor={
            **HALF,
            "patch_size": 14,
            "downsample_ratio": 2,
            "candidate_resolutions": [[384 * w, 384 * h] for w in range(1, 10) for h in range(1, 9 // w + 1)],
        },
    ),
    "glm4v": _checkpoint("glm4v", {"size": {"shortest_edge": 12_544, "longest_edge": 9_633_792}}),
    "qwen2_audio": _checkpoint("qwen2_audio", _WHISPER),
    "qwen3_asr": _checkpoint("qwen3_asr", _WHISPER),
}


def load(files):
    return load_family({name: json.dumps(config).encode() for name, config in files.items()})


def family(name):
    return load(CHECKPOINTS[name])
