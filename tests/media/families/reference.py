"""A case's result from the processors of transformers, under the tensor names that vLLM reads."""

import numpy as np
import transformers
from transformers.video_utils import VideoMetadata

from tests.media.families.cases import Result
from tests.media.families.checkpoints import CHECKPOINTS
from tests.media.families.inputs import new_tokenizer, picture, sound

_LLAVA = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
# The processor, its image processor or feature extractor, its video processor, and its own settings.
_PROCESSORS = {
    "qwen2_vl": ("Qwen2VL", "Qwen2VLImageProcessor", "Qwen2VL", {}),
    "qwen2_5_vl": ("Qwen2_5_VL", "Qwen2VLImageProcessor", "Qwen2VL", {}),
    "qwen3_vl": ("Qwen3VL", "Qwen2VLImageProcessor", "Qwen3VL", {}),
    "smolvlm": ("Idefics3", "Idefics3ImageProcessor", None, {"image_seq_len": 64}),
    "llava": ("Llava", "CLIPImageProcessor", None, _LLAVA),
    "llava_padded": ("Llava", "LlavaImageProcessor", None, _LLAVA),
    "llava_next": ("LlavaNext", "LlavaNextImageProcessor", None, _LLAVA),
    "llama4": ("Llama4", "Llama4ImageProcessor", None, {}),
    "phi4": ("Phi4Multimodal", "Phi4MultimodalImageProcessor", None, {}),
    "pixtral": ("Pixtral", "PixtralImageProcessor", None, {}),
    "mistral3": ("Pixtral", "PixtralImageProcessor", None, {"patch_size": 14, "spatial_merge_size": 2}),
    "kimi_k25": ("Kimi_K25", "Kimi_K25ImageProcessor", "Kimi_K25", {}),
    "gemma3": ("Gemma3", "Gemma3ImageProcessor", None, {}),
    "glm4v": ("Glm4v", "Glm4vImageProcessor", "Glm4v", {}),
    "qwen2_audio": ("Qwen2Audio", "WhisperFeatureExtractor", None, {}),
    "qwen3_asr": ("Qwen3ASR", "Qwen3ASRFeatureExtractor", None, {}),
}
_TOKENS = {
    "phi4": {"image_token": "<|endoftext10|>", "audio_token": "<|endoftext11|>"},
    "gemma3": {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    },
    "qwen3_asr": {
        "audio_token": "<|audio_pad|>",
        "audio_bos_token": "<|audio_start|>",
        "audio_eos_token": "<|audio_end|>",
    },
}
_MAIN = ("pixel_values", "pixel_values_videos", "image_pixel_values", "input_features")
_OF_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids", "video_metadata")


def image_processor(checkpoint, suffix=""):
    """With the suffix `Pil`, the one that needs no torchvision."""
    settings = CHECKPOINTS[checkpoint]["preprocessor_config.json"]
    return getattr(transformers, _PROCESSORS[checkpoint][1] + suffix)(**settings)


def theirs(case):
    if case.checkpoint == "deepseek_vl2":
        return _from_vllm(case)
    output = dict(_processor(case.checkpoint)(text=[case.prompt], return_tensors="pt", **_arguments(case)))
    values = next(output.pop(name) for name in _MAIN if name in output).float().numpy()
    sides = {name: np.asarray(value) for name, value in output.items() if name not in _OF_TEXT}
    if case.checkpoint == "smolvlm":
        values, sides["pixel_attention_mask"] = values[0], sides["pixel_attention_mask"][0]
    if case.checkpoint == "kimi_k25":
        sides = {"grid_thws": sides["image_grid_thw"]}
    if case.checkpoint == "llama4":
        alone = image_processor("llama4")(picture(*case.source), return_tensors="pt", **case.overrides)
        sides["aspect_ratios"] = np.asarray(alone["aspect_ratios"])
    if case.checkpoint == "qwen3_asr":
        mask = sides["input_features_mask"]
        sides = {"feature_attention_mask": mask, "audio_feature_lengths": mask.sum(-1)}
    return Result(output["input_ids"][0].tolist(), values, sides)


def _tokenizer(checkpoint):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=new_tokenizer(),
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        **_TOKENS.get(checkpoint, {}),
    )


def _processor(checkpoint):
    name, _, video, settings = _PROCESSORS[checkpoint]
    files, parts = CHECKPOINTS[checkpoint], {"tokenizer": _tokenizer(checkpoint)}
    if video:
        config = files.get("video_preprocessor_config.json", files["preprocessor_config.json"])
        parts["video_processor"] = getattr(transformers, f"{video}VideoProcessor")(**config)
    if checkpoint == "phi4":
        parts["audio_processor"] = transformers.Phi4MultimodalFeatureExtractor()
    # Over SmolVLM's three resizes the two backends drift apart, so it is held to Pillow's exactly.
    first = image_processor(checkpoint, "Pil" if checkpoint == "smolvlm" else "")
    return getattr(transformers, f"{name}Processor")(first, **parts, **settings)


def _arguments(case):
    if case.modality == "image":
        return {"images": [picture(*case.source)], "images_kwargs": dict(case.overrides)}
    if case.modality == "audio":
        return {"audio": [sound(*case.source)]}
    width, height, count, rate = case.source
    frames = [np.asarray(picture(width, height, index)) for index in range(count)]
    settings = {
        "do_sample_frames": True,
        "fps": None if "num_frames" in case.overrides else 2,
        **case.overrides,
    }
    metadata = VideoMetadata(total_num_frames=count, fps=rate, duration=count / rate)
    if count == 1:
        # The processors refuse a lone frame, which is to be encoded as that frame twice.
        frames, settings["do_sample_frames"] = frames * 2, False
        metadata.frames_indices = [0, 0] if case.checkpoint == "qwen3_vl" else [0]
    return {"videos": [np.stack(frames)], "videos_kwargs": {**settings, "video_metadata": [metadata]}}


def _from_vllm(case):
    from vllm.transformers_utils.processors.deepseek_vl2 import DeepseekVLV2Processor

    settings = CHECKPOINTS[case.checkpoint]["processor_config.json"]
    output = DeepseekVLV2Processor(_tokenizer(case.checkpoint), **settings)(
        text=case.prompt, images=[picture(*case.source)]
    )
    sides = {"images_spatial_crop": output["images_spatial_crop"].numpy()}
    return Result(output["input_ids"][0, 1:].tolist(), output["pixel_values"].numpy(), sides)
