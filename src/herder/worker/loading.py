"""Builds the engine that suits a checkpoint."""

import logging
import sys
import threading
from dataclasses import replace
from typing import Any

import msgspec
import torch
import transformers
from transformers import AutoConfig, AutoTokenizer

from herder.core.errors import SetupError
from herder.settings.worker import EngineSettings, RoleSettings
from herder.wire.receiver import TensorReceiver
from herder.worker.batcher import EmbeddingEngine, EncodingEngine
from herder.worker.blocks import BlockPool
from herder.worker.checkpoint import Checkpoint, first_line
from herder.worker.constraints import THREAD_STACK_BYTES, GrammarCompiler
from herder.worker.engine import Engine
from herder.worker.experts.peers import Peers
from herder.worker.kv_copier import KvCopier
from herder.worker.model import support
from herder.worker.model.attention import KvCache, KvShape
from herder.worker.model.encoder import Encoder, Pooling
from herder.worker.model.runner import ModelRunner
from herder.worker.model.sentence_settings import SentenceSettings
from herder.worker.model.weights import choose_device, load_embedder, load_generator, load_vision_model
from herder.worker.scheduler import Scheduler
from herder.worker.served import ServedModel, Vision
from herder.worker.stop_strings import vocabulary_of
from herder.worker.vision.encoder import VisionEncoder

logger = logging.getLogger(__name__)

CPU_CACHE_BYTES = 2 * 2**30
VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model")


class GenerationConfig(msgspec.Struct):
    eos_token_id: int | list[int] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    def sampling_defaults(self) -> dict[str, float]:
        given = msgspec.structs.asdict(self).items()
        return {name: value for name, value in given if value is not None and name != "eos_token_id"}


def load(checkpoint: Checkpoint, settings: EngineSettings, peers: Peers | None = None) -> ServedModel:
    if settings.threads:
        torch.set_num_threads(settings.threads)
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    config = _read(AutoConfig, checkpoint, "config")
    roles = settings if isinstance(settings, RoleSettings) else RoleSettings()
    if (checkpoint.folder / "modules.json").is_file():
        if roles.role != "regular":
            raise SetupError(f"--role {roles.role} is not supported for embedding models")
        return _load_embedder(checkpoint, config, settings)
    if roles.role == "encode":
        return replace(_load_vision_encoder(checkpoint, config, settings), roles=roles)
    return replace(_load_decoder(checkpoint, config, settings, peers), roles=roles)


def _load_decoder(
    checkpoint: Checkpoint, config: Any, settings: EngineSettings, peers: Peers | None
) -> ServedModel:
    support.check_decoder(config)
    text = config.get_text_config()
    context = support.decoder_context(text, settings.max_model_len)
    tokenizer = _load_tokenizer(checkpoint)
    generation = checkpoint.optional("generation_config.json", GenerationConfig)
    model, vision_model = load_generator(checkpoint, config, settings, peers)
    family = support.vision_family(config)
    encoder = VisionEncoder(family(vision_model), settings.mm_embedding_cache_bytes) if family else None

    head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    shape = KvShape(
        text.num_hidden_layers, text.num_key_value_heads, head_size, settings.kv_block_size, model.dtype
    )
    blocks = settings.num_gpu_blocks_override or _cache_bytes(settings, model.device) // shape.block_bytes
    context = _fit_context(context, blocks * shape.block_size, settings)
    size = f"{blocks * shape.block_size} tokens ({blocks * shape.block_bytes // 2**20} MiB)"
    try:
        cache = KvCache(shape, blocks, model.device)
    except RuntimeError as error:
        raise SetupError(f"A KV cache of {size} does not fit; lower --kv-cache-memory-bytes") from error
    logger.info("The KV cache holds %s, and the context length is %d", size, context)

    pool = BlockPool(blocks, shape.block_size, caching=not settings.no_enable_prefix_caching)
    scheduler = Scheduler(pool, settings.max_num_seqs, _step_tokens(settings))
    copier = KvCopier(cache, text.vocab_size)
    engine = Engine(scheduler, ModelRunner(model, cache, copier, encoder).step, settings.max_num_queued_reqs)
    if peers:
        peers.enlist(engine, model.lend_experts)
    named = [text.eos_token_id, generation.eos_token_id, tokenizer.eos_token_id]
    ends = [token for end in named for token in (end if isinstance(end, list) else [end])]
    eos_token_ids = frozenset(token for token in ends if token is not None and 0 <= token < text.vocab_size)
    vocab_size = max(text.vocab_size, len(tokenizer))
    return ServedModel(
        checkpoint=checkpoint,
        config=config.to_dict(),
        settings=settings,
        engine=engine,
        model_counters=model.counters,
        tokenizer=tokenizer.backend_tokenizer,
        vocabulary=vocabulary_of(tokenizer.backend_tokenizer),
        context_length=context,
        vocab_size=text.vocab_size,
        dtype=str(model.dtype),
        vision=Vision(encoder, TensorReceiver(settings)) if encoder else None,
        kv_copier=copier,
        grammars=_load_grammars(tokenizer, vocab_size, eos_token_ids),
        eos_token_ids=eos_token_ids,
        sampling_defaults=generation.sampling_defaults(),
    )


def _load_vision_encoder(checkpoint: Checkpoint, config: Any, settings: EngineSettings) -> ServedModel:
    support.check_decoder(config)
    if not (family := support.vision_family(config)):
        raise SetupError(f"--role encode needs a vision model, and {checkpoint.name} is none")
    text, tokenizer = config.get_text_config(), _load_tokenizer(checkpoint)
    model = load_vision_model(checkpoint, config, settings)
    encoder = VisionEncoder(family(model), settings.mm_embedding_cache_bytes)
    sizes = settings.max_num_seqs, _step_tokens(settings), settings.max_num_queued_reqs
    return ServedModel(
        checkpoint=checkpoint,
        config=config.to_dict(),
        settings=settings,
        engine=EncodingEngine(encoder.embed, *sizes, settings.encoder_flush_ms / 1000),
        tokenizer=tokenizer.backend_tokenizer,
        vocabulary=vocabulary_of(tokenizer.backend_tokenizer),
        context_length=support.decoder_context(text, settings.max_model_len),
        vocab_size=text.vocab_size,
        dtype=str(model.dtype),
        vision=Vision(encoder, TensorReceiver(settings)),
    )


def _load_embedder(checkpoint: Checkpoint, config: Any, settings: EngineSettings) -> ServedModel:
    support.check_encoder(config, settings)
    pooling = Pooling.read(checkpoint.folder)
    tokenizer = _load_tokenizer(checkpoint)
    sentences = SentenceSettings.read(checkpoint, tokenizer)
    model = load_embedder(checkpoint, config, settings)
    # RoBERTa and its kin number positions from after their padding id.
    unused = getattr(getattr(model, "embeddings", None), "padding_idx", -1) + 1
    longest = config.max_position_embeddings - unused
    trained = min(sentences.longest_input, longest)
    engine = EmbeddingEngine(
        Encoder(model, pooling, sentences.dimensions).embed,
        settings.max_num_seqs,
        _step_tokens(settings),
        settings.max_num_queued_reqs,
    )
    return ServedModel(
        checkpoint=checkpoint,
        config=config.to_dict(),
        settings=settings,
        engine=engine,
        tokenizer=tokenizer.backend_tokenizer,
        vocabulary=vocabulary_of(tokenizer.backend_tokenizer),
        context_length=support.limit_context(longest, settings.max_model_len or trained),
        vocab_size=config.vocab_size,
        dtype=str(model.dtype),
    )


def _read(auto_class: Any, checkpoint: Checkpoint, what: str) -> Any:
    try:
        return auto_class.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except Exception as error:
        # A broken file raises anything from a KeyError to a bare Exception.
        raise SetupError(f"Cannot load the {what} of {checkpoint.name}: {first_line(error)}") from error


def _load_tokenizer(checkpoint: Checkpoint) -> Any:
    # Without a vocabulary, `transformers` would make up an empty one.
    if not any(any(checkpoint.folder.glob(pattern)) for pattern in VOCABULARIES):
        raise SetupError(f"{checkpoint.name} has no tokenizer.json")
    tokenizer = _read(AutoTokenizer, checkpoint, "tokenizer")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise SetupError(f"The tokenizer {type(tokenizer).__name__} of {checkpoint.name} is not supported")
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.backend_tokenizer.no_truncation()
    return tokenizer


def _load_grammars(tokenizer: Any, vocab_size: int, eos_token_ids: frozenset[int]) -> GrammarCompiler | None:
    threading.stack_size(THREAD_STACK_BYTES)
    try:
        return GrammarCompiler(tokenizer.backend_tokenizer.to_str(), vocab_size, eos_token_ids)
    except ValueError as error:
        logger.warning("Structured output is off, as llguidance cannot use this tokenizer: %s", error)
        return None


def _step_tokens(settings: EngineSettings) -> int:
    """On a CPU, a longer chunk of prompt is no faster, and stalls running streams for seconds."""
    return settings.max_num_batched_tokens or (512 if choose_device(settings.device).type == "cpu" else 4096)


def _cache_bytes(settings: EngineSettings, device: torch.device) -> int:
    if settings.kv_cache_memory_bytes or device.type == "cpu":
        return settings.kv_cache_memory_bytes or CPU_CACHE_BYTES
    free, total = torch.cuda.mem_get_info(device)
    share = int(total * settings.gpu_memory_utilization) - torch.cuda.memory_reserved(device)
    return max(0, min(share, int(free * settings.gpu_memory_utilization)))


def _fit_context(context: int, capacity: int, settings: EngineSettings) -> int:
    """The longest sequence must fit in the cache alone, or it could never finish."""
    if context <= capacity:
        return context
    if settings.max_model_len or capacity < 2:
        raise SetupError(
            f"The KV cache holds {capacity} tokens, fewer than the context length of {context}; "
            "lower --max-model-len or raise --kv-cache-memory-bytes"
        )
    logger.warning("The context length is cut from %d to fit; --kv-cache-memory-bytes gives more", context)
    return capacity
