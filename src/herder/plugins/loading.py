"""Finds the plugins that the settings name, and adds their parsers and media families."""

from collections.abc import Sequence
from importlib.metadata import entry_points

from herder.core.errors import SetupError
from herder.formats.parsing import catalog
from herder.formats.parsing.json_bodies import Arguments, Envelope
from herder.formats.parsing.syntax import CallSyntax, ThoughtFormat, ToolFormat
from herder.media.families.registry import add_family
from herder.plugins.interface import Plugin, ToolMarkers

GROUP = "herder.plugins"


def load_plugins(names: Sequence[str]) -> dict[str, Plugin]:
    """Parsers and families are added for the whole process."""
    installed = {entry.name.lower(): entry for entry in entry_points(group=GROUP)} if names else {}
    plugins = {}
    for name in (name.strip().lower() for name in names):
        if name not in installed:
            raise SetupError(
                f"No plugin is named {name!r}; installed: {', '.join(sorted(installed)) or 'none'}"
            )
        try:
            if not isinstance(plugin := installed[name].load()(), Plugin):
                raise TypeError("its entry point does not make a herder.Plugin")
            _add_formats(plugin)
        except Exception as error:
            raise SetupError(
                f"The plugin {name} cannot be loaded: {type(error).__name__}: {error}"
            ) from error
        plugins[name] = plugin
    return plugins


def _add_formats(plugin: Plugin) -> None:
    for name, calls in plugin.tool_parsers.items():
        catalog.add_format(name, ToolFormat((_syntax(calls),)))
    for name, thought in plugin.reasoning_parsers.items():
        if not (thought.open.strip() and thought.close.strip()):
            raise ValueError(f"the reasoning parser {name} needs both markers")
        catalog.add_format(name, ThoughtFormat(thought.open, thought.close))
    for model_type, family in plugin.media_families.items():
        add_family(model_type, family)


def _syntax(markers: ToolMarkers) -> CallSyntax:
    if not markers.open.partition("{name}")[0].strip():
        raise ValueError("a tool call must open with a marker")
    if "{name}" in markers.open:
        return CallSyntax(head=markers.open, body=Arguments(), tail=markers.close)
    return CallSyntax(open=markers.open, body=Envelope(), close=markers.close)
