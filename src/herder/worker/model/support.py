"""Which models the engine computes exactly. Anything else is refused by name, before its weights load."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from herder.core.errors import SetupError
from herder.settings.worker import EngineSettings
from herder.worker.vision.base import VisionFamily
from herder.worker.vision.idefics3 import Idefics3
from herder.worker.vision.qwen3_vl import Qwen3Vl

ARCHITECTURES = (
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
)
VISION_FAMILIES: Mapping[str, type[VisionFamily]] = MappingProxyType(
    {
        "Idefics3ForConditionalGeneration": Idefics3,
        "SmolVLMForConditionalGeneration": Idefics3,
        "Qwen3VLForConditionalGeneration": Qwen3Vl,
    }
)
VISION_DECODERS = ("llama", "qwen3_vl_text")
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
"""The others change with the length of the input, which would mix up batched and cached sequences."""


def check_encoder(config: Any, settings: EngineSettings) -> None:
    if config.is_encoder_decoder or not hasattr(config, "max_position_embeddings"):
        raise SetupError(f"The architecture {config.model_type} is not supported for embeddings")
    if quantization := getattr(config, "quantization_config", None):
        raise SetupError(
            f"Embedding models quantized with {quantization.get('quant_method')} are not supported"
        )
    for flag, given in (
        ("--quantization", settings.quantization),
        ("--expert-parallel-size", settings.expert_parallel_size > 1),
        ("--kernels triton", settings.kernels == "triton"),
    ):
        if given:
            raise SetupError(f"{flag} is not supported for embedding models")


def count_experts(config: Any, ranks: int) -> int:
    """In each layer that has any."""
    experts = getattr(config.get_text_config(), "num_experts", None) or 0
    if ranks > 1 and not experts:
        raise SetupError(
            f"--expert-parallel-size {ranks} needs experts, and {_architecture(config)} has none"
        )
    if experts % ranks:
        raise SetupError(f"--expert-parallel-size {ranks} does not divide the model's {experts} experts")
    return experts


def check_decoder(config: Any) -> None:
    architecture, supported = _architecture(config), (*ARCHITECTURES, *VISION_FAMILIES)
    if architecture not in supported:
        raise SetupError(
            f"The architecture {architecture} is not supported; "
            f"{', '.join(supported)} and sentence-transformers models are"
        )
    text = config.get_text_config()
    if architecture in VISION_FAMILIES and text.model_type not in VISION_DECODERS:
        raise SetupError(f"The architecture {architecture} is not supported with a {text.model_type} decoder")
    if (rope_type := text.rope_parameters.get("rope_type")) not in ROPE_TYPES:
        raise SetupError(f"The RoPE type {rope_type} is not supported; {', '.join(ROPE_TYPES)} are")


def vision_family(config: Any) -> type[VisionFamily] | None:
    return VISION_FAMILIES.get(_architecture(config))


def _architecture(config: Any) -> str:
    if config.architectures:
        return str(config.architectures[0])
    by_model_type = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return str(by_model_type.get(config.model_type, config.model_type))


def decoder_context(config: Any, wanted: int | None) -> int:
    rope = config.rope_parameters
    longest = config.max_position_embeddings
    if rope["rope_type"] == "yarn":
        longest = max(longest, int(rope["original_max_position_embeddings"] * (rope.get("factor") or 1)))
    context = limit_context(longest, wanted)
    window = getattr(config, "sliding_window", None)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if window and slides and window < context:
        raise SetupError(
            f"Sliding-window attention is not supported; --max-model-len {window} keeps within this model's"
        )
    return context


def limit_context(longest: int, wanted: int | None) -> int:
    if wanted and wanted > longest:
        raise SetupError(f"--max-model-len {wanted} is more than the model's {longest} tokens")
    return wanted or longest
