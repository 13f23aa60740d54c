"""Which optional extra brings which module, so that a missing one is a line of advice."""

from importlib.util import find_spec
from types import MappingProxyType

from herder.core.errors import SetupError

_MODULES = MappingProxyType(
    {
        "worker": ("torch", "transformers", "llguidance"),
        "plot": ("matplotlib",),
        "postgres": ("asyncpg",),
        "redis": ("redis",),
        "otel": ("opentelemetry.sdk", "opentelemetry.exporter"),
    }
)


def missing_extra(module: str) -> SetupError | None:
    for extra, modules in _MODULES.items():
        if module in modules:
            return SetupError(
                f'{module} is not installed; in Herder\'s source folder, run: pip install ".[{extra}]"'
            )
    return None


def require_extra(extra: str) -> None:
    """Checks without importing, which for torch would take seconds."""
    for module in _MODULES[extra]:
        if find_spec(module) is None and (advice := missing_extra(module)):
            raise advice
