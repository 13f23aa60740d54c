"""The operator's choices of how conversations are rendered and parsed."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from herder.core.errors import SetupError
from herder.formats.parsing.catalog import SYMPHONY_NAMES, thought_format, tool_format
from herder.settings.gateway import ParserSettings

_EVERY_MODEL = ""


@dataclass(frozen=True)
class ChatOptions:
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    folding: Mapping[str, bool] = field(default_factory=dict)

    def folds(self, model: str | None) -> bool:
        return self.folding.get(model or _EVERY_MODEL, self.folding.get(_EVERY_MODEL, False))


def chat_options(settings: ParserSettings) -> ChatOptions:
    tools, reasoning = _name(settings.tool_call_parser), _name(settings.reasoning_parser)
    if settings.parser == "symphony" and (family := tools or reasoning) in SYMPHONY_NAMES:
        tools, reasoning = tools or family, reasoning or family
    for flag, kind, name in (
        ("tool-call", "tool_parser", tools),
        ("reasoning", "reasoning_parser", reasoning),
    ):
        if problem := parser_problem(kind, name):
            raise SetupError(f"--{flag}-parser: {problem}")
    folding = {}
    for entry in settings.late_system_messages:
        model, _, choice = entry.rpartition("=")
        if _name(choice) not in ("keep", "fold"):
            raise SetupError(f"--late-system-messages takes keep, fold or MODEL=either, but got {entry!r}")
        folding[model.strip()] = _name(choice) == "fold"
    return ChatOptions(tools, reasoning, folding)


def parser_problem(kind: str, name: str | None) -> str | None:
    """`kind` is `tool_parser` or `reasoning_parser`."""
    find = tool_format if kind == "tool_parser" else thought_format
    try:
        find(_name(name) or "passthrough")
    except LookupError as error:
        return str(error)
    return None


def _name(text: str | None) -> str | None:
    """`hf` asks for each model's own format, which is what probing finds."""
    name = (text or "").strip().lower()
    return None if name in ("", "auto", "hf") else name
