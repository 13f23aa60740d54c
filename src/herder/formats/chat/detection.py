"""Choosing a model's parsers: the right one reads back the call that the template wrote."""

import json
from collections.abc import Collection
from dataclasses import replace

from herder.core.events import PartKind
from herder.formats.chat.probes import ARGUMENTS, TOOL, Habits
from herder.formats.parsing.catalog import THOUGHT_FORMATS, TOOL_FORMATS
from herder.formats.parsing.marked import MarkedGrammar
from herder.formats.parsing.parser import Grammar
from herder.formats.parsing.patterns import literal_start
from herder.formats.parsing.syntax import ToolFormat
from herder.formats.parsing.whole import parse

_SIGNS = (
    ("<|tool_call_start|>", "lfm2"),
    ("List of tools: ", "lfm2"),
    ("<|tool_call|>", "granite"),
    ("<|tool_calls_section_begin|>", "kimik2"),
    ("functools[", "firefunction"),
    ("function<｜tool▁sep｜>", "deepseek"),
    ("<tool_call>", "qwen"),
)
"""For templates that write no call: what else gives the format away."""


def unread_text(grammar: Grammar, call_text: str) -> int | None:
    """How much of the probe is left as text, or None if the call does not come back as it went in."""
    parsed = parse(grammar, call_text, [TOOL])
    calls = [(call.start.name, json.loads(call.text)) for call in parsed.calls() if call.complete]
    return len(parsed.text(PartKind.TEXT)) if calls == [(TOOL.name, ARGUMENTS)] else None


def detect_tool_format(habits: Habits, source: str, tokens: Collection[str]) -> str | None:
    if text := habits.call_text:
        # Formats share markers, so the one that accounts for the most text wins.
        left = {name: unread_text(MarkedGrammar(each), text) for name, each in _plausible(text)}
        readers = {name: count for name, count in left.items() if count is not None}
        return min(readers, key=readers.__getitem__, default=None)
    if not (habits.shows_tools or habits.tools_error):
        return None
    known = habits.tool_prompt + source
    return next((name for sign, name in _SIGNS if sign in known or sign in tokens), None)


def as_the_template_writes(tools: ToolFormat, habits: Habits) -> ToolFormat:
    """Puts first the one of a format's syntaxes that this model uses."""
    for syntax in tools.syntaxes if habits.call_text else ():
        if unread_text(MarkedGrammar(ToolFormat((syntax,))), habits.call_text or "") is not None:
            return replace(tools, usual=syntax)
    return tools


def detect_thought_format(habits: Habits, source: str, tokens: Collection[str]) -> str | None:
    """A template may never write the markers that its model does, so the vocabulary counts too."""
    for evidence in (habits.thinking_prompts + source, tokens):
        for name, thought in THOUGHT_FORMATS.items():
            marked = thought.open in evidence or (thought.close in evidence and not thought.repeats)
            if marked and (not thought.answer or thought.answer in evidence):
                return name
    return None


def _plausible(text: str) -> list[tuple[str, ToolFormat]]:
    return [
        (name, each)
        for name, each in TOOL_FORMATS.items()
        if any(literal_start(syntax.start) in text for syntax in each.syntaxes)
    ]
