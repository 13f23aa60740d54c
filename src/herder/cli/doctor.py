"""`herder doctor`: what the gateway would make of a model's chat template."""

import asyncio
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from herder.cli.terminal import escaped, one_line
from herder.core.errors import HerderError, SetupError, WorkerError
from herder.settings.gateway import GatewaySettings, ParserSettings
from herder.settings.parse import parse_settings
from herder.settings.schema import setting

if TYPE_CHECKING:
    from herder.formats.chat.model import ChatModel
    from herder.formats.files import ModelFiles

DESCRIPTION = """\
Renders a conversation with a tool call through a model's chat template, and says whether agents will work
on it. Exits with status 1 if they will not.

  herder doctor Qwen/Qwen3-8B
  herder doctor chat_template.jinja
  herder doctor grpc://gpu1:50051"""

ANSWER_SECS = 60.0
TEMPLATE_SUFFIXES = (".jinja", ".jinja2", ".j2", ".txt")
STAND_IN_TOKENS = b'{"bos_token": "<BOS>", "eos_token": "<EOS>"}'


@dataclass(frozen=True, kw_only=True)
class DoctorSettings(ParserSettings):
    """Model"""

    model_or_url: str = setting("", "A folder, a hub id, a template file, or a worker's or gateway's URL.")
    chat_template: str | None = setting(None, "A Jinja file to use in place of the model's template.")
    api_key: str | None = setting(None, "The key for that URL.")


def main(argv: list[str]) -> int:
    settings = parse_settings(
        DoctorSettings, argv, prog="herder doctor", description=DESCRIPTION, positional=["model_or_url"]
    )
    from herder.formats.chat.checks import checks

    model = _load(settings.model_or_url.strip(), settings)
    print("Rendered prompt:\n")
    print(escaped(model.habits.sample, keep="\n\t") or "(the template renders no conversation)", end="\n\n")
    found = checks(model)
    for check in found:
        print(f"{check.subject + ':':21}{'' if check.ok else 'PROBLEM: '}{one_line(check.finding)}")
    return 0 if all(check.ok for check in found) else 1


def _load(place: str, settings: DoctorSettings) -> "ChatModel":
    from herder.formats.files import ModelFiles, read_location
    from herder.formats.load import load_chat_model

    template, path = settings.chat_template, Path(place)
    if re.search(r"://|:[0-9]+/?$", place) and not path.exists():
        files = asyncio.run(_files_behind(place, settings.api_key))
    elif path.suffix.lower() in TEMPLATE_SUFFIXES or path.name == "chat_template.json":
        files, template = ModelFiles(place, {"tokenizer_config.json": STAND_IN_TOKENS}), place
    else:
        files = read_location(place)
    return load_chat_model(files, template, settings)


async def _files_behind(url: str, api_key: str | None) -> "ModelFiles":
    """A worker's own files, or else those of the model that it names."""
    from herder.engines.base import Target, TokenEngine
    from herder.engines.connector import Connector
    from herder.engines.urls import parse_worker_url
    from herder.formats.files import read_bundle, read_location

    try:
        async with asyncio.timeout(ANSWER_SECS):
            target = Target(url=parse_worker_url(url), api_key=api_key)
            engine, info = await Connector(GatewaySettings()).detect(target)
            try:
                if isinstance(engine, TokenEngine):
                    with suppress(WorkerError):
                        return read_bundle(await engine.tokenizer_bundle())
            finally:
                engine.disconnect()
    except (HerderError, TimeoutError) as error:
        raise SetupError(
            f"cannot ask that server for its model: {str(error) or 'it does not answer'}"
        ) from None
    if not (location := info.tokenizer or next(iter(info.models), None)):
        raise SetupError("that server names no model; give the model's folder or hub id instead")
    try:
        return read_location(location)
    except SetupError as error:
        raise SetupError(f"{error}. Give the folder or hub id of that server's model instead") from None
