"""Tool-call and reasoning formats. Three bytes choose the two formats and the options; the rest is text."""

import re
from functools import cache

from fuzz.cutting import same_however_cut
from herder.core.request import ToolChoice
from herder.formats.parsing.catalog import THOUGHT_FORMATS, TOOL_FORMATS, thought_format, tool_format
from herder.formats.parsing.harmony import HarmonyGrammar
from tests.formats.parsing.examples import ARGS, CALLS, THOUGHTS, TOOLS, grammar, stream, tool

TOOL_NAMES = [*TOOL_FORMATS, "harmony", "passthrough"]
THOUGHT_NAMES = [*THOUGHT_FORMATS, "passthrough"]
THINKING, ONE_CALL, CUT_OFF, NO_CALLS = 1, 2, 4, 8
OFFERED = [
    *TOOLS,
    tool("plan", legs={"type": "array", "items": {"type": "object"}}, note={"type": ["string", "object"]}),
]
RICH_CALLS = [("plan", {"legs": [{"a": -1.5e3}, None], "note": 'é\n"🧪\\', "x": True}), ("tide", {"days": 2})]
HARMONY = (
    "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>commentary to=functions.tide "
    f"<|constrain|>json<|message|>{ARGS}<|call|><|start|>assistant<|channel|>final<|message|>Noon.<|return|>"
)


@cache
def _grammar(tools, thoughts):
    return HarmonyGrammar() if tools == "harmony" else grammar(tools, thoughts, ["<|sep|>"])


def seed(text, tools="qwen", thoughts="base", options=0):
    return bytes([TOOL_NAMES.index(tools), THOUGHT_NAMES.index(thoughts), options]) + text.encode()


def _seeds():
    for name, format in TOOL_FORMATS.items():
        yield from (seed(text, name) for each, text in CALLS if tool_format(each) is format)
        spelled = format.syntaxes[0].spell(RICH_CALLS)
        yield seed(f"So:\n{spelled}", name)
        yield seed(f"hm{spelled}</think>{spelled}", name, options=THINKING)
    for name, format in THOUGHT_FORMATS.items():
        yield from (seed(text, thoughts=name) for each, text in THOUGHTS if thought_format(each) is format)
    yield from (seed(HARMONY * 2, "harmony", options=options) for options in range(NO_CALLS))


SEEDS = list(_seeds())
WORDS = {word for each in SEEDS for word in re.findall(rb"<[^<>]{1,40}>|\[[A-Z_/]+\]", each[3:])}
WORDS |= {b"\\ud83e", b"\\uddea", b"\\x41", b"\\U0001f9ea", b"'''", b"\n```\n", b"None", b"1e999", b" " * 64}


def check(data):
    tools, thoughts, options = data[:3].ljust(3, b"\0")
    chosen = _grammar(TOOL_NAMES[tools % len(TOOL_NAMES)], THOUGHT_NAMES[thoughts % len(THOUGHT_NAMES)])
    choice = ToolChoice(mode="none" if options & NO_CALLS else "auto", parallel=not options & ONE_CALL)
    settings = {"tools": OFFERED, "choice": choice, "thinking": bool(options & THINKING)}
    return same_however_cut(
        lambda pieces: stream(chosen, pieces, bool(options & CUT_OFF), **settings),
        data[3:].decode(errors="replace"),
    )
