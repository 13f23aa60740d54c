"""Loading a model's format. Both calls block, and raise only `SetupError`."""

import ctypes
from pathlib import Path

from herder.core.errors import SetupError
from herder.formats.base import ModelFormat
from herder.formats.config import ModelConfig
from herder.formats.files import ModelFiles, decode_text, first_line, read_bundle, read_location
from herder.formats.template_format import TemplateFormat
from herder.formats.templating.template import ChatTemplate
from herder.formats.tokenizing.encoders import use_calling_thread
from herder.formats.tokenizing.tiktoken_model import load_tiktoken_model
from herder.formats.tokenizing.tokenizer import ModelTokenizer
from herder.formats.tokenizing.tokenizer_json import load_tokenizer_json
from herder.settings.gateway import ModelSettings


def load_format(location: str, settings: ModelSettings) -> ModelFormat:
    """`location` is a folder, a tokenizer file in one, or a hub id."""
    return _load(read_location(location), settings)


def load_bundle(bundle: bytes, settings: ModelSettings) -> ModelFormat:
    """`bundle` is the ZIP file that a worker serves."""
    return _load(read_bundle(bundle), settings)


def _load(files: ModelFiles, settings: ModelSettings) -> ModelFormat:
    try:
        config = ModelConfig(files)
        templates = _templates(files, config, settings.chat_template)
        return TemplateFormat(
            _tokenizer(files, config, settings.tokenizer_cache_l1_max_memory), templates, config
        )
    except (SetupError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in a tokenizer library is not an `Exception`.
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise SetupError(
            f"the tokenizer or configuration of {files.origin} is malformed ({cause})"
        ) from error
    finally:
        _return_freed_memory()


def _return_freed_memory() -> None:
    """Parsing a vocabulary frees tens of megabytes, which glibc would otherwise keep."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _tokenizer(files: ModelFiles, config: ModelConfig, cache_bytes: int) -> ModelTokenizer:
    use_calling_thread()
    if "tokenizer.json" in files.contents:
        return load_tokenizer_json(files, config, cache_bytes)
    for name in files.contents:
        if name == "tiktoken.model" or name.endswith(".tiktoken"):
            return load_tiktoken_model(files, name, config, cache_bytes)
    raise SetupError(
        f"{files.origin} has no tokenizer.json or tiktoken.model; name a folder with one in --tokenizer-path"
    )


def _templates(files: ModelFiles, config: ModelConfig, override: str | None) -> dict[str, ChatTemplate]:
    named_tokens = config.named_tokens()
    if override:
        what = f"the chat template {override}"
        return {"default": ChatTemplate(_read_template(override, what), named_tokens, what)}
    return {
        name: ChatTemplate(source, named_tokens, f"the {name} chat template of {files.origin}")
        for name, source in config.chat_templates().items()
        if name in ("default", "tool_use")
    }


def _read_template(location: str, what: str) -> str:
    path = Path(location.strip()).expanduser()
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {what}: {error.strerror}") from None
    if path.suffix.lower() == ".json":
        source = (
            ModelConfig(ModelFiles(what, {"chat_template.json": data})).chat_templates().get("default", "")
        )
    else:
        source = decode_text(data, what)
    if not source.strip():
        raise SetupError(f"{what} is empty")
    return source
