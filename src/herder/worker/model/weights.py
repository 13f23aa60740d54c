"""Puts a checkpoint's weights on a device."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

from herder.core.errors import SetupError
from herder.settings.worker import EngineSettings
from herder.worker.checkpoint import Checkpoint, first_line
from herder.worker.experts.routers import choose_router
from herder.worker.kernels.choice import choose_kernels
from herder.worker.model import support
from herder.worker.model.building import Builder, make_skeleton
from herder.worker.model.decoder import Decoder
from herder.worker.model.fp8 import scale_block
from herder.worker.model.matrices import WeightReader
from herder.worker.model.shards import Shards

if TYPE_CHECKING:
    from herder.worker.experts.peers import Peers

logger = logging.getLogger(__name__)


def choose_device(name: str) -> torch.device:
    name = name.strip().lower()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index or "0").isdecimal():
        raise SetupError(f"--device {name} is not auto, cpu, cuda or cuda:N")
    if int(index or 0) >= torch.cuda.device_count():
        raise SetupError(f"--device {name} is not there: PyTorch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", int(index or 0))


def choose_dtype(config: Any, settings: EngineSettings) -> torch.dtype:
    if settings.dtype != "auto":
        dtype: torch.dtype = getattr(torch, settings.dtype)
        return dtype
    # Few CPUs multiply 16-bit floats as fast as float32.
    if choose_device(settings.device).type == "cpu":
        return torch.float32
    dtype = config.dtype or config.get_text_config().dtype or torch.float32
    return dtype if dtype.itemsize > 1 else torch.bfloat16


def load_generator(
    checkpoint: Checkpoint, config: Any, settings: EngineSettings, peers: "Peers | None" = None
) -> tuple[Decoder, Any]:
    """The decoder, and for a vision family the rest of its model."""
    kernels = choose_kernels(settings.kernels, choose_device(settings.device))
    experts = support.count_experts(config, peers.size if peers else 1)
    with _building(checkpoint, config, settings) as builder:
        decoder = builder.decoder(kernels, choose_router(experts, settings.moe_strategy, peers, kernels))
        return decoder, builder.vision_model(decoder.embed) if support.vision_family(config) else None


def load_vision_model(checkpoint: Checkpoint, config: Any, settings: EngineSettings) -> Any:
    """Reads none of the decoder's weights."""
    with _building(checkpoint, config, settings) as builder:
        return builder.vision_model(None)


@contextmanager
def _building(checkpoint: Checkpoint, config: Any, settings: EngineSettings) -> Iterator[Builder]:
    device, dtype, block = choose_device(settings.device), choose_dtype(config, settings), scale_block(config)
    auto_class = AutoModelForImageTextToText if support.vision_family(config) else AutoModelForCausalLM
    skeleton = _skeleton(checkpoint, auto_class, config, dtype)
    try:
        _fetch(checkpoint, device)
        reader = WeightReader(Shards(checkpoint), device, dtype, settings.quantization == "fp8", block)
        yield Builder(skeleton, reader)
    except (OSError, ValueError, torch.OutOfMemoryError) as error:
        raise SetupError(f"Cannot load the weights of {checkpoint.name}: {first_line(error)}") from error


def _skeleton(checkpoint: Checkpoint, auto_class: Any, config: Any, dtype: torch.dtype) -> Any:
    try:
        return make_skeleton(auto_class, config, dtype)
    except Exception as error:
        # A layer that is given a bad value raises anything from a KeyError to an AssertionError.
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise SetupError(f"The config.json of {checkpoint.name} gives no model ({cause})") from error


def _fetch(checkpoint: Checkpoint, device: torch.device) -> None:
    checkpoint.fetch_weights()
    logger.info("Loading the weights of %s on %s", checkpoint.name, device)


def load_embedder(checkpoint: Checkpoint, config: Any, settings: EngineSettings) -> Any:
    """As `transformers` loads and runs it, since these are small and of many architectures."""
    device, dtype = choose_device(settings.device), choose_dtype(config, settings)
    _skeleton(checkpoint, AutoModel, config, dtype)  # Refuses a bad config before the weights download.
    _fetch(checkpoint, device)
    try:
        model, report = AutoModel.from_pretrained(
            checkpoint.folder,
            config=config,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        model.to(device)
    except (OSError, ValueError, SafetensorError, torch.OutOfMemoryError) as error:
        raise SetupError(f"Cannot load the weights of {checkpoint.name}: {first_line(error)}") from error
    # `transformers` fills these with random numbers. BERT's pooler is never used.
    faulty = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    if names := sorted(name for name in faulty if not name.startswith("pooler.")):
        more = f" and {len(names) - 1} more" if names[1:] else ""
        raise SetupError(f"{checkpoint.name} lacks a weight, or has it in another shape: {names[0]}{more}")
    return model.eval()
