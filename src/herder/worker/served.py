"""A loaded model, as the gRPC services see it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from herder.formats.detokenizer import Vocabulary
from herder.settings.worker import EngineSettings, RoleSettings
from herder.wire.receiver import TensorReceiver
from herder.worker.batcher import EmbeddingEngine, EncodingEngine
from herder.worker.checkpoint import Checkpoint
from herder.worker.constraints import GrammarCompiler
from herder.worker.engine import Engine

if TYPE_CHECKING:
    from herder.worker.kv_copier import KvCopier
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
    roles: RoleSettings = field(default_factory=RoleSettings)
    engine: Engine | EmbeddingEngine | EncodingEngine
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    context_length: int
    vocab_size: int
    dtype: str
    vision: Vision | None = None
    kv_copier: "KvCopier | None" = None
    grammars: GrammarCompiler | None = None
    eos_token_ids: frozenset[int] = frozenset()
    sampling_defaults: dict[str, float] = field(default_factory=dict)
    model_counters: Callable[[], dict[str, int]] = dict
    """The experts held, steps with other ranks and kernel launches, for `GetCounters`."""

    @property
    def name(self) -> str:
        return self.settings.served_model_name or self.checkpoint.name
