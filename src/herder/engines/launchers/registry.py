"""Finds the launcher that the settings ask for, and refuses what it cannot do."""

from collections.abc import Mapping
from types import MappingProxyType

from herder.core.errors import SetupError
from herder.engines.launchers.base import Launcher
from herder.engines.launchers.flags import EngineFlags
from herder.engines.launchers.sglang import Sglang
from herder.engines.launchers.tokenspeed import TokenSpeed
from herder.engines.launchers.vllm import Vllm
from herder.settings.commands import ServeSettings

LAUNCHERS: Mapping[str, type[Launcher]] = MappingProxyType(
    {"vllm": Vllm, "sglang": Sglang, "tokenspeed": TokenSpeed}
)


def launcher_for(settings: ServeSettings) -> Launcher:
    backend, mode = settings.backend, settings.connection_mode
    if backend is None or backend not in LAUNCHERS:
        raise SetupError(f"--backend {backend} is a provider, not an engine to start; use `herder launch`")
    kind = LAUNCHERS[backend]
    if mode not in kind.modes:
        raise SetupError(f"--backend {backend} takes --connection-mode {' or '.join(kind.modes)}, not {mode}")
    if settings.topology == "epd" or (settings.topology == "pd" and not kind.splits):
        raise SetupError(
            f"--topology {settings.topology} cannot start {kind.title}; start its workers yourself, "
            "and name them in `herder launch --prefill URL --decode URL`"
        )
    flags = EngineFlags(settings.engine_args)
    if flag := flags.given("--served-model-name", *kind.reserved):
        raise SetupError(f"the engine's {flag} is set by herder serve, and cannot be passed on")
    moves_tokenizer = flags.given("--revision", "--tokenizer", "--tokenizer-revision")
    if mode == "zmq" and moves_tokenizer and not settings.tokenizer_path:
        raise SetupError(f"over ZMQ the gateway tokenizes, so {moves_tokenizer} needs --tokenizer-path too")
    name = ("--served-model-name", settings.served_model_name or settings.model_path)
    return kind(settings.model_path, mode, EngineFlags((*flags.words, *name)))
