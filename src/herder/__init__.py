"""Herder, an LLM inference gateway. Only the names in `__all__` are public; the packages are internal."""

from importlib.metadata import version

__version__ = version("herder")
__all__ = ["__version__"]
