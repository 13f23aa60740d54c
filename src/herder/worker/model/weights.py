"""Puts a checkpoint's weights on a device."""

import logging
from typing import Any

import torch
from safetensors import SafetensorError

from herder.core.errors import SetupError
from herder.settings.worker import EngineSettings
from herder.worker.checkpoint import Checkpoint, first_line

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


def load_weights(
    auto_class: Any, checkpoint: Checkpoint, config: Any, settings: EngineSettings, **options: Any
) -> Any:
    device = choose_device(settings.device)
    # Few CPUs multiply 16-bit floats as fast as float32.
    dtype = "float32" if settings.dtype == "auto" and device.type == "cpu" else settings.dtype
    folder = checkpoint.fetch_weights()
    logger.info("Loading the weights of %s on %s", checkpoint.name, device)
    try:
        model, report = auto_class.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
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
