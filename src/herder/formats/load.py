"""Loading a model's format. These calls block, and raise only `SetupError`."""

import ctypes
import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from herder.core.errors import SetupError
from herder.core.paths import user_path
from herder.formats.base import ModelFormat
from herder.formats.chat.checks import checks
from herder.formats.chat.harmony import chat_model
from herder.formats.chat.model import ChatModel
from herder.formats.chat.options import chat_options
from herder.formats.config import ModelConfig
from herder.formats.files import ModelFiles, decode_text, first_line, read_bundle, read_location
from herder.formats.template_format import TemplateFormat
from herder.formats.templating.template import ChatTemplate
from herder.formats.tokenizing.encoders import use_calling_thread
from herder.formats.tokenizing.tiktoken_model import load_tiktoken_model
from herder.formats.tokenizing.tokenizer import ModelTokenizer
from herder.formats.tokenizing.tokenizer_json import load_tokenizer_json
from herder.settings.gateway import ModelSettings, ParserSettings

log = logging.getLogger(__name__)


def load_format(location: str, settings: ModelSettings) -> ModelFormat:
    """`location` is a folder, a tokenizer file in one, or a hub id."""
    return _load(read_location(location), settings)


def load_bundle(bundle: bytes, settings: ModelSettings) -> ModelFormat:
    """`bundle` is the ZIP file that a worker serves."""
    return _load(read_bundle(bundle), settings)


def load_chat_model(files: ModelFiles, template_file: str | None, settings: ParserSettings) -> ChatModel:
    """The template that serves requests with tools. `files` need not hold a tokenizer."""
    with _reading(files):
        config = ModelConfig(files)
        templates = _templates(files, config, template_file)
        if not (template := templates.get("tool_use") or templates.get("default")):
            raise SetupError(f"{files.origin} has no chat template; name one with --chat-template")
        tokens: Collection[str] = ()
        if "tokenizer.json" in files.contents or "tiktoken.model" in files.contents:
            tokens = _tokenizer(files, config, cache_bytes=0).added_tokens
        return chat_model(template, chat_options(settings), tokens)


def _load(files: ModelFiles, settings: ModelSettings) -> ModelFormat:
    options = chat_options(settings)
    with _reading(files):
        config = ModelConfig(files)
        templates = _templates(files, config, settings.chat_template)
        tokenizer = _tokenizer(files, config, settings.tokenizer_cache_l1_max_memory)
        chats = {name: chat_model(each, options, tokenizer.added_tokens) for name, each in templates.items()}
        if chat := chats.get("tool_use") or chats.get("default"):
            _log_checks(files.origin, chat)
        return TemplateFormat(tokenizer, chats, config)


def _log_checks(origin: str, chat: ChatModel) -> None:
    found = checks(chat)
    findings = ". ".join(f"{check.subject}: {check.finding}" for check in found)
    level = logging.INFO if all(check.ok for check in found) else logging.WARNING
    log.log(level, "Checked the chat template of %s. %s.", origin, findings)


@contextmanager
def _reading(files: ModelFiles) -> Iterator[None]:
    try:
        yield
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
    path = user_path(location.strip())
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
