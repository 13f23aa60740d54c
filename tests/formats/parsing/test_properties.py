"""Every parser gives one result however its input is split, and `Checked` fails on any illegal event."""

import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from herder.core.request import ToolChoice
from herder.formats.parsing.catalog import THOUGHT_FORMATS, TOOL_FORMATS, thought_format, tool_format
from herder.formats.parsing.harmony import MARKERS, HarmonyGrammar
from tests.formats.parsing.examples import ARGS, CALLS, THOUGHTS, grammar, stream

FILLERS = [
    "\n",
    "\n\n",
    " ",
    " " * 70,
    "```",
    "\n```\n",
    "`",
    '"',
    "'",
    "\\",
    "\\u12",
    "{",
    "}",
    "[",
    "]",
    ",",
]
FILLERS += ["<", "é🧪", "word", "tide", "days", "12", "null", "x" * 300, "\ud800"]
HARMONY = (
    f"<|channel|>analysis<|message|>hm<|end|><|start|>assistant to=functions.tide<|message|>{ARGS}<|call|>"
)


def mangled(rng, examples):
    """A few examples, with pieces of them dropped, repeated or replaced."""
    pieces = re.findall(r"<[^<>]*>|\w+|.", "".join(rng.choices(examples, k=rng.randint(1, 3))), re.DOTALL)
    for _ in range(rng.randint(0, 5)):
        at = rng.randrange(len(pieces) + 1)
        pieces[at : at + rng.randint(0, 2)] = rng.choices(FILLERS + pieces, k=rng.randint(0, 2))
    text = "".join(pieces)
    return text[: rng.randint(0, len(text))] if rng.random() < 0.3 else text


def check_splits(rng, syntax, examples, rounds=40):
    for _ in range(rounds):
        text = mangled(rng, examples)
        options = {"thinking": rng.random() < 0.3, "choice": ToolChoice(parallel=rng.random() < 0.8)}
        whole = stream(syntax, [text], **options)
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randint(1, 30)))
        assert (
            stream(syntax, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], **options)
            == whole
        )
        assert stream(syntax, text, **options) == whole


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_tool_parser_ignores_splits(name):
    examples = [text for each, text in CALLS if tool_format(each) is TOOL_FORMATS[name]]
    examples.append(TOOL_FORMATS[name].syntaxes[0].spell([("tide", {"days": 2, "x": [{"y": "z"}]})] * 2))
    check_splits(
        random.Random(name), grammar(name, "base", ["<|sep|>"]), [*examples, "<think>hm", "</think>"]
    )


@pytest.mark.parametrize("name", THOUGHT_FORMATS)
def test_a_reasoning_parser_ignores_splits(name):
    examples = [text for each, text in THOUGHTS if thought_format(each) is THOUGHT_FORMATS[name]]
    check_splits(random.Random(name), grammar("qwen", name), [*examples, CALLS[2][1]])


def test_harmony_ignores_splits():
    check_splits(random.Random(0), HarmonyGrammar(), [HARMONY, *MARKERS], rounds=200)


TEXT = st.text(st.characters(codec="utf-8"), max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)
QWEN, PYTHONIC = grammar("qwen"), grammar("pythonic")


@settings(max_examples=60)
@given(VALUES, st.booleans(), st.sampled_from([None, 2]))
def test_valid_json_passes_unchanged(value, ensure_ascii, indent):
    text = json.dumps({"a": value}, ensure_ascii=ensure_ascii, indent=indent)
    assert stream(QWEN, f'<tool_call>{{"name":"tide","arguments":{text}}}</tool_call>') == [
        ("tide", text, True)
    ]


@settings(max_examples=60)
@given(VALUES)
def test_python_literals_keep_their_value(value):
    [(_, text, _)] = stream(PYTHONIC, f"[tide(a={value!r})]")
    assert json.loads(text) == {"a": value}
