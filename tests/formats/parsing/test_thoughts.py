import pytest

from herder.formats.parsing.catalog import thought_format
from tests.formats.parsing.examples import grammar, parse

QWEN = grammar("qwen", "qwen3")
CALL = '<tool_call>\n{"name":"read","arguments":{"path":"a.py"}}\n</tool_call>'
READ = ("read", '{"path":"a.py"}', True)


def test_a_call_before_the_end_of_the_thought_is_returned():  # Field case 8
    assert parse(QWEN, f"<think>need the file\n{CALL}") == [("reasoning", "need the file", True), READ]
    assert parse(QWEN, f"<think>{CALL}</think>Reading.") == [READ, ("text", "Reading.", True)]


@pytest.mark.parametrize(
    "thought",
    [
        CALL.replace("read", "undeclared"),
        f"like so:\n```\n{CALL}\n```",
        CALL[:-20],
        CALL.removesuffix("</tool_call>") + "is one way",
    ],
)
def test_an_undeclared_fenced_or_unfinished_call_stays_in_the_thought(thought):
    parts = parse(QWEN, f"<think>{thought}</think>No.")
    assert parts == [("reasoning", thought, True), ("text", "No.", True)]


def test_an_unfinished_draft_does_not_swallow_the_real_call():
    draft = "<tool_call><function=read><parameter=path>or so"
    call = "<tool_call><function=read><parameter=path>a.py</parameter></function></tool_call>"
    parts = parse(grammar("qwen_xml", "qwen3"), f"<think>{draft}</think>{call}")
    assert parts == [("reasoning", draft, True), READ]


def test_a_call_drafted_in_the_thought_and_then_made_counts_once():
    other = CALL.replace("a.py", "b.py")
    parts = parse(QWEN, f"<think>{CALL}\nYes.</think>{CALL.replace(':', ': ')}{other}")
    assert parts == [READ, ("reasoning", "Yes.", True), ("read", '{"path":"b.py"}', True)]


def test_a_thought_that_the_prompt_opened_stays_a_thought_when_cut_off():  # Field case 9
    thinking = thought_format("qwen3").is_open_after("<|im_start|>assistant\n<think>\n")
    assert parse(QWEN, "First I should", thinking=thinking, cut_off=True) == [
        ("reasoning", "First I should", False)
    ]


@pytest.mark.parametrize(
    ("name", "prompt", "inside"),
    [
        ("qwen3", "user: what is <think>?\nassistant\n", False),
        ("qwen3", "assistant\n<think>\n\n</think>\n\n", False),
        ("deepseek_r1", "assistant\n", True),
        ("deepseek_r1", "assistant\n<think>\n</think>", False),
        ("gemma4", "model\n<|channel>thought\n", True),
    ],
)
def test_the_prompt_decides_where_the_reply_starts(name, prompt, inside):
    assert thought_format(name).is_open_after(prompt) is inside


def test_text_that_lags_its_tokens_does_not_leak_the_marker():  # Field case 10
    assert parse(QWEN, "hm</think>Yes", thinking=True) == [("reasoning", "hm", True), ("text", "Yes", True)]


def test_only_the_newlines_around_markers_are_dropped():
    parts = parse(QWEN, "\n<think>\n a\n\nb \n</think>\n\n    code\n")
    assert parts == [("reasoning", " a\n\nb ", True), ("text", "    code\n", True)]


def test_an_empty_thought_is_no_part():
    assert parse(QWEN, "<think>\n\n</think>\n\nHi") == [("text", "Hi", True)]


def test_an_answer_may_speak_of_the_markers():
    answer = "Models write <think> and </think>."
    assert parse(QWEN, f"<think>hm</think>{answer}")[1:] == [("text", answer, True)]
    assert parse(QWEN, "Use `<think>`.") == [("text", "Use `<think>`.", True)]


def test_a_fence_left_open_in_the_thought_ends_with_it():
    assert parse(QWEN, f"<think>```\nx</think>{CALL}") == [("reasoning", "```\nx", True), READ]
