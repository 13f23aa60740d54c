"""Herder, an LLM inference gateway. Only the names in `__all__` are public; the packages are internal."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from herder.core.errors import SetupError
    from herder.plugins.interface import (
        Answer,
        Caller,
        Plugin,
        ReasoningMarkers,
        Refused,
        ToolMarkers,
        WorkerState,
    )
    from herder.server.gateway import Gateway
    from herder.settings.gateway import GatewaySettings

__version__ = version("herder")
__all__ = [
    "Answer",
    "Caller",
    "Gateway",
    "GatewaySettings",
    "Plugin",
    "ReasoningMarkers",
    "Refused",
    "SetupError",
    "ToolMarkers",
    "WorkerState",
    "__version__",
]

_HOMES = {"Gateway": "server.gateway", "GatewaySettings": "settings.gateway", "SetupError": "core.errors"}


def __getattr__(name: str) -> object:
    """Imports on first use, so that `herder --help` and the worker do not load the gateway."""
    if name not in __all__:
        raise AttributeError(f"module 'herder' has no attribute {name!r}")
    return getattr(import_module(f"herder.{_HOMES.get(name, 'plugins.interface')}"), name)
