"""Which family a checkpoint belongs to. A family's module, and Pillow with it, is imported on first use."""

from collections.abc import Callable, Mapping
from importlib import import_module
from types import MappingProxyType

from herder.core.errors import SetupError
from herder.media.families.base import Family
from herder.media.families.checkpoint import FILES, Checkpoint

__all__ = ["FILES", "add_family", "load_family"]

_BY_MODEL_TYPE: Mapping[str, str] = MappingProxyType(
    {
        "deepseek_vl_v2": "deepseek_vl2:load",
        "gemma3": "gemma3:Gemma3",
        "glm4v": "glm4v:Glm4V",
        "glm4v_moe": "glm4v:Glm4V",
        "kimi_k25": "kimi_k25:KimiK25",
        "llama4": "llama4:Llama4",
        "llava": "llava:load",
        "llava_next": "llava_next:LlavaNext",
        "mistral3": "pixtral:Pixtral",
        "phi3_v": "phi3_v:Phi3V",
        "phi4mm": "phi4:Phi4",
        "qwen2_audio": "qwen_audio:Qwen2Audio",
        "qwen3_omni_moe": "qwen3_omni:Qwen3Omni",
        "qwen3_asr": "qwen_audio:Qwen3Asr",
        "idefics3": "idefics3:Idefics3",
        "smolvlm": "idefics3:Idefics3",
        "qwen2_vl": "qwen2_vl:Qwen2VL",
        "qwen2_5_vl": "qwen2_vl:Qwen25VL",
        "qwen3_vl": "qwen3_vl:Qwen3VL",
        "qwen3_vl_moe": "qwen3_vl:Qwen3VL",
        "qwen3_5": "qwen3_vl:Qwen3VL",
        "qwen3_5_moe": "qwen3_vl:Qwen3VL",
    }
)
_WITHOUT_PREPROCESSOR_FILE = ("deepseek_vl_v2",)

_ADDED: dict[str, Callable[[Checkpoint], Family | None]] = {}


def add_family(model_type: str, family: str | Callable[[Checkpoint], Family | None]) -> None:
    """For plugins. A string is the known `model_type` that this one is preprocessed as."""
    if isinstance(family, str) and family not in _BY_MODEL_TYPE:
        raise ValueError(f"no family is known for the model_type {family!r}")
    _ADDED[model_type] = _built_in(family) if isinstance(family, str) else family


def _built_in(model_type: str) -> Callable[[Checkpoint], Family | None]:
    module, _, name = _BY_MODEL_TYPE[model_type].partition(":")
    return lambda checkpoint: getattr(import_module(f"{__package__}.{module}"), name)(checkpoint)


def load_family(files: Mapping[str, bytes]) -> Family | None:
    """`files` holds those of `FILES` that the checkpoint has. None: its media, if any, are not known here."""
    checkpoint = Checkpoint.of(files)
    model_type = str(checkpoint.model.get("model_type"))
    known = model_type in _ADDED or model_type in _BY_MODEL_TYPE
    if not known or not checkpoint.image.get("do_resize", True):
        return None
    described = checkpoint.image or "preprocessor_config.json" in files
    guesses = "vision_config" in checkpoint.model and not described
    if guesses and model_type not in (*_ADDED, *_WITHOUT_PREPROCESSOR_FILE):
        raise SetupError(
            f"The {model_type} checkpoint has no preprocessor_config.json, "
            "and no image_processor in processor_config.json"
        )
    try:
        return (_ADDED.get(model_type) or _built_in(model_type))(checkpoint)
    except Exception as error:
        raise SetupError(
            f"The {model_type} checkpoint's preprocessing settings are unusable: {error!r}"
        ) from error
