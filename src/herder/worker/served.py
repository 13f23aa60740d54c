"""A loaded model, as the gRPC services see it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from herder.formats.detokenizer import Vocabulary
from herder.settings.worker import EngineSettings
from herder.wire.receiver import TensorReceiver
from herder.worker.checkpoint import Checkpoint
from herder.worker.constraints import GrammarCompiler
from herder.worker.embedding import EmbeddingEngine
from herder.worker.engine import Engine

if TYPE_CHECKING:
    from herder.worker.vision.encoder import VisionEncoder


@dataclass(frozen=True)
class Vision:
    encoder: "VisionEncoder"
    receiver: TensorReceiver


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    checkpoint: Checkpoint
    config: dict[str, Any]
    """As in `config.json`."""
    settings: EngineSettings
    engine: Engine | EmbeddingEngine
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    context_length: int
    vocab_size: int
    dtype: str
    vision: Vision | None = None
    grammars: GrammarCompiler | None = None
    eos_token_ids: frozenset[int] = frozenset()
    sampling_defaults: dict[str, float] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.settings.served_model_name or self.checkpoint.name
