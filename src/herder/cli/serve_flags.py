"""Reads the command line of `herder serve`, on which another engine's flags may stand among Herder's."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields, replace
from functools import partial

from herder.core.errors import SetupError
from herder.engines.launchers.registry import launcher_for
from herder.settings.commands import ServeSettings
from herder.settings.gateway import GatewaySettings
from herder.settings.parse import parse_settings
from herder.settings.schema import flag_of, settings_of
from herder.settings.smg import SMG_FLAGS, SMG_SERVE_FLAGS, serve_spellings
from herder.settings.worker import EngineSettings

DESCRIPTION = """\
Serves a model: starts the gateway and its workers, and restarts a worker that dies.

  herder serve HuggingFaceTB/SmolLM2-135M-Instruct
  herder serve HuggingFaceTB/SmolLM2-135M-Instruct --topology pd
  herder serve Qwen/Qwen3-8B --backend vllm --data-parallel-size 2 --max-model-len 8192

With --backend, the engine gets every flag that is not the gateway's, and all that follows `--`."""

_CHOOSING = ("--backend", "--router-backend", "--connection-mode", "--config")
_ALWAYS_OWN = ("--config", "--help", "--h", "--enable-token-usage-details", "--servicer-impl")


def read_serve_settings(
    argv: Sequence[str], warn: Callable[[str], None], environ: Mapping[str, str] = os.environ
) -> ServeSettings:
    parse = partial(
        parse_settings,
        ServeSettings,
        prog="herder serve",
        description=DESCRIPTION,
        environ=environ,
        foreign=SMG_FLAGS + SMG_SERVE_FLAGS,
        spellings=serve_spellings(),
    )
    end = argv.index("--") if "--" in argv else len(argv)
    choosing, _ = _divide(argv[:end], lambda flag: flag in _CHOOSING)
    choice = parse(choosing, warn=lambda _: None)
    if choice.backend is None:
        return _for_builtin(parse(argv, positional=("model",), warn=warn))
    own_flags = _own_flags() - set(launcher_for(choice).claimed)
    own, passed = _divide(argv[:end], partial(_is_own, own_flags), bare_is_own=True)
    settings = parse(own, positional=("model",), warn=warn)
    if name := next((name for name in _builtin_only() if _is_set(settings, name)), None):
        raise SetupError(
            f"{name} is a setting of the built-in engine; list the engine's flags in engine_args"
        )
    settings = replace(settings, engine_args=(*settings.engine_args, *passed, *argv[end + 1 :]))
    launcher_for(settings)
    return settings


def _for_builtin(settings: ServeSettings) -> ServeSettings:
    if settings.connection_mode != "grpc":
        raise SetupError(
            f"--connection-mode {settings.connection_mode} needs --backend: "
            "the built-in engine speaks only gRPC"
        )
    for name in ("engine_python", "engine_args"):
        if _is_set(settings, name):
            raise SetupError(f"{flag_of(name)} needs --backend")
    return settings


def _is_set(settings: ServeSettings, name: str) -> bool:
    return bool(getattr(settings, name) != getattr(ServeSettings, name))


def _builtin_only() -> list[str]:
    shared = {field.name for field in fields(GatewaySettings)} | {"served_model_name"}
    return [field.name for field in fields(EngineSettings) if field.name not in shared]


def _own_flags() -> set[str]:
    builtin = _builtin_only()
    declared = [entry for entry in settings_of(ServeSettings) if entry.name not in builtin]
    flags = {flag for entry in declared for flag in (entry.flag, *entry.option.aliases)}
    negated = {f"--no-{entry.flag[2:]}" for entry in declared if entry.switch}
    return flags | negated | set(serve_spellings()) | set(_ALWAYS_OWN)


def _is_own(own: Collection[str], flag: str) -> bool:
    return flag in own or flag.startswith("--router-")


def _divide(
    argv: Sequence[str], is_own: Callable[[str], bool], bare_is_own: bool = False
) -> tuple[list[str], list[str]]:
    """A value goes where its flag went. Of the words after one of Herder's flags, only the first must."""
    own: list[str] = []
    others: list[str] = []
    receiver = rest = own if bare_is_own else others
    for word in argv:
        if not re.match(r"--|-[A-Za-z]", word):
            receiver.append(word)
            receiver = rest if receiver is own else others
            continue
        name, joined, _ = word.partition("=")
        receiver = own if is_own(flag_of(name)) else others
        receiver.append(word)
        if joined:
            receiver = rest
    return own, others
