"""Reads `--config FILE`. Scalars stay text, so that the key `0123` or the name `no` keeps its spelling."""

import codecs
import json
import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from herder.core.errors import SetupError
from herder.core.paths import is_stream, user_path
from herder.settings.values import Given

MAX_BYTES = 4 * 2**20
_QUOTED_WORD = r""" ['"](?!<).{3,}['"]"""

Pairs = list[tuple[str, object]]


def read_config(path: str) -> list[tuple[str, Given]]:
    """The file's keys as written. A name that ends in neither .json nor .toml means YAML."""
    text = _read_once(path, user_path(path).stat().st_ino) if is_stream(path) else read_text(path)
    if not text.strip():
        return []
    formats = {".json": ("JSON", _json), ".toml": ("TOML", _toml)}
    language, parse = formats.get(Path(path).suffix.lower(), ("YAML", _yaml))
    try:
        pairs = parse(text)
    except RecursionError:
        raise SetupError(f"{path} is nested too deeply") from None
    except ValueError as error:
        unseen = "; it holds a no-break space, which is not a space here" if "\xa0" in text else ""
        raise SetupError(f"{path} is not valid {language}: {error}{unseen}") from None
    return [(key, _given(f"{path}: {key}", value)) for key, value in pairs]


@cache
def _read_once(path: str, inode: int) -> str:
    """`herder serve` parses its settings twice, and would find a pipe empty the second time."""
    return read_text(path)


def read_text(path: str) -> str:
    try:
        with user_path(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SetupError(f"cannot read the config file {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise SetupError(f"the config file {path} is larger than {MAX_BYTES // 2**20} MiB")
    try:
        # JSON's rules tell UTF-8, -16 and -32 apart, with or without a byte order mark.
        text = codecs.decode(data, json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}: line {line} is not UTF-8 or UTF-16; save the file as UTF-8") from None
    # Files that were joined with `cat` carry a byte order mark at the start of each part.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")


def _given(origin: str, value: object) -> Given:
    def text(scalar: object) -> str:
        if isinstance(scalar, dict | list) or scalar is None:
            raise SetupError(f"{origin} must be a value or a list of values; settings are not nested")
        return str(scalar).lower() if isinstance(scalar, bool) else str(scalar)

    if isinstance(value, list):
        return Given(origin, [text(item) for item in value if item is not None])
    return Given(origin, None if value is None else text(value))


class _Object(dict[str, object]):
    """A JSON object that remembers repeated keys."""

    def __init__(self, pairs: Pairs) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def _json(text: str) -> Pairs:
    top = json.loads(text, parse_int=str, parse_float=str, parse_constant=str, object_pairs_hook=_Object)
    if not isinstance(top, _Object):
        raise ValueError('expected an object of settings, such as {"port": 30000}')
    return top.pairs


def _toml(text: str) -> Pairs:
    return list(tomllib.loads(text, parse_float=str).items())


def _yaml(text: str) -> Pairs:
    import yaml

    def plain(node: Any, depth: int = 0) -> object:
        if node.tag.startswith("!"):
            raise ValueError(f"line {node.start_mark.line + 1}: put a value that starts with ! in quotes")
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        if isinstance(node, yaml.SequenceNode) and depth == 0:
            return [plain(item, 1) for item in node.value]
        return {}

    top = compose_yaml(text)
    if top is None or plain(top) is None:
        return []
    if not isinstance(top, yaml.MappingNode):
        raise ValueError("expected YAML lines such as `port: 30000`; name a TOML file *.toml")
    return [(str(plain(key)), plain(value)) for key, value in top.value]


def compose_yaml(text: str) -> Any:
    import yaml

    from herder.settings.yaml_loader import Loader

    try:
        return yaml.compose(text, Loader)
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message shows the line, and its problem quotes parts of it. They may hold a key.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"line {line}: {re.sub(_QUOTED_WORD, '', str(error.problem))}") from None
    except yaml.YAMLError:
        raise ValueError("it holds control characters") from None
