"""The tokenizer of a simulated worker. It shares no code with the gateway's, so each can check the other."""

import json
import re
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from herder.core.errors import SetupError
from herder.core.prompt import TokenIds, pack_ids
from herder.sim.vocabulary import write_tokenizer

MAX_WORDS = 4096
WORD_TOKEN = re.compile("[Ġ▁][a-z]{4,}")


class SimTokenizer:
    def __init__(self, folder: Path | str | None = None, chat_template: str | None = None) -> None:
        if folder is not None and not Path(folder, "tokenizer.json").is_file():
            raise SetupError(f"{folder} holds no tokenizer.json")
        if folder is None or chat_template is not None:
            folder = self._assemble(folder, chat_template)
        self.folder = Path(folder).absolute()
        self._tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._settings = _read_settings(self.folder)
        self.vocab_size: int = self._tokenizer.get_vocab_size()
        self.eos: int | None = self._tokenizer.token_to_id(self._special_tokens.get("eos_token", ""))

    def _assemble(self, source: Path | str | None, chat_template: str | None) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="herder-sim-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        if source is None:
            write_tokenizer(folder)
        else:
            for path in Path(source).glob("*.json"):
                if path.name != "chat_template.json":
                    shutil.copyfile(path, folder / path.name)
        if chat_template is not None:
            settings = _read_settings(folder) | {"chat_template": chat_template}
            (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return folder

    @cached_property
    def words(self) -> Sequence[tuple[int, str]]:
        """The ids and texts of tokens that are a space and a word. Default answers are made of these."""
        vocabulary = self._tokenizer.get_vocab(with_added_tokens=False)
        words = sorted(
            (id, f" {token[1:]}") for token, id in vocabulary.items() if WORD_TOKEN.fullmatch(token)
        )
        if not words:
            raise SetupError(f"The tokenizer in {self.folder} has no whole words to answer with")
        return words[:MAX_WORDS]

    def encode(self, text: str, *, add_special_tokens: bool = False) -> TokenIds:
        return pack_ids(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=False))

    def decode_each(self, groups: Sequence[Sequence[int]]) -> list[str]:
        """The text that each group adds; a character split across groups goes to the last of them."""
        stream = DecodeStream(skip_special_tokens=False)
        return ["".join(stream.step(self._tokenizer, id) or "" for id in group) for group in groups]

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> TokenIds:
        """Raises `jinja2.TemplateError` if the template refuses the conversation."""
        flat = [{**message, "content": _text_of(message.get("content"))} for message in messages]
        variables = {"add_generation_prompt": True, **self._special_tokens, **variables}
        return self.encode(self._template.render(variables, messages=flat))

    @cached_property
    def _special_tokens(self) -> dict[str, str]:
        return {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in self._settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }

    @cached_property
    def _template(self) -> jinja2.Template:
        file = self.folder / "chat_template.jinja"
        source = file.read_text(encoding="utf-8") if file.is_file() else self._settings.get("chat_template")
        if not isinstance(source, str):
            _refuse("The model has no chat template")
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **style: json.dumps(
            value, **{"ensure_ascii": False, **style}
        )
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda f: datetime.now().strftime(f))
        return environment.from_string(source)


@lru_cache(maxsize=64)
def load_tokenizer(folder: Path | str | None = None, chat_template: str | None = None) -> SimTokenizer:
    """One shared instance for equal arguments. With no folder, the simulator's own tokenizer."""
    return SimTokenizer(folder, chat_template)


def _read_settings(folder: Path) -> dict[str, Any]:
    file = folder / "tokenizer_config.json"
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _text_of(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(part["text"] for part in content if "text" in part)
    return content or ""


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
