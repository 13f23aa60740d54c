"""What a sentence-transformers model's files say besides its modules."""

import logging
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta, Struct

from herder.core.errors import SetupError
from herder.worker.checkpoint import SENTENCE_CONFIGS, SENTENCE_MODEL_CONFIG, Checkpoint

logger = logging.getLogger(__name__)

Count = Annotated[int, Meta(ge=1)]


class InputConfig(Struct):
    max_seq_length: Count | None = None
    do_lower_case: bool | None = None


class ModelConfig(Struct):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: Count | None = None


@dataclass(frozen=True)
class SentenceSettings:
    longest_input: int
    dimensions: int | None

    @classmethod
    def read(cls, checkpoint: Checkpoint, tokenizer: Any) -> "SentenceSettings":
        """The gateway tokenizes, so what would change the text cannot be honoured here."""
        file = next((name for name in SENTENCE_CONFIGS if (checkpoint.folder / name).is_file()), None)
        inputs = checkpoint.optional(file, InputConfig) if file else InputConfig()
        if inputs.do_lower_case and tokenizer.encode("Sheep") != tokenizer.encode("sheep"):
            raise SetupError(f"do_lower_case in {file} is not supported with a tokenizer that keeps case")
        model = checkpoint.optional(SENTENCE_MODEL_CONFIG, ModelConfig)
        if prompt := (model.prompts or {}).get(model.default_prompt_name or ""):
            logger.warning(
                "default_prompt_name is not applied: clients must start each input with %r", prompt
            )
        return cls(inputs.max_seq_length or int(tokenizer.model_max_length), model.truncate_dim)
