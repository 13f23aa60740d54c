import pytest

from herder.core.request import ToolChoice
from herder.formats.parsing.harmony import HarmonyGrammar
from tests.formats.parsing.examples import ARGS, parse

HARMONY = HarmonyGrammar()
THOUGHT = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
HM = ("reasoning", "hm", True)
TIDE = ("tide", ARGS, True)


def test_channels_become_parts():
    parts = parse(HARMONY, f"{THOUGHT}<|channel|>final<|message|>Noon <b>.<|return|>")
    assert parts == [HM, ("text", "Noon <b>.", True)]


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.tide <|constrain|>json",
        " to=functions.tide<|channel|>commentary json",
        "<|channel|>analysis to=tide code",
    ],
)
@pytest.mark.parametrize("end", ["<|call|>", ""])
def test_a_message_to_a_function_is_a_call(header, end):
    assert parse(HARMONY, f"{header}<|message|>{ARGS}{end}") == [TIDE]
    assert parse(HARMONY, f"{THOUGHT}{header}<|message|>{ARGS}{end}") == [HM, TIDE]


def test_a_preamble_is_text():
    call = f"<|start|>assistant<|channel|>commentary to=functions.tide<|message|>{ARGS}<|call|>"
    text = f"<|channel|>commentary<|message|>Looking.<|end|>{call}{call}"
    assert parse(HARMONY, text) == [("text", "Looking.", True), TIDE, TIDE]
    assert parse(HARMONY, text, choice=ToolChoice(parallel=False)) == [("text", "Looking.", True), TIDE]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("<|channel|>analysis<|message|>First", [("reasoning", "First", False)]),
        (f"{THOUGHT}<|channel|>commentary to=functions.ti", [("reasoning", "hm", False)]),
        (' to=functions.tide<|channel|>commentary<|message|>{"po', [("tide", '{"po', False)]),
    ],
)
def test_a_reply_may_be_cut_off(text, parts):
    assert parse(HARMONY, text, cut_off=True) == parts


@pytest.mark.parametrize("text", ["It is noon.", "<|channel|>final It is noon.<|return|>"])
def test_text_without_a_proper_header_is_kept(text):
    assert parse(HARMONY, text) == [("text", "It is noon.", True)]
