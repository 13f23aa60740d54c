import contextlib
import itertools
import re

import pytest

from herder.core.errors import InvalidRequest
from herder.core.request import Constraint, Message, Reasoning, Templating, Text
from tests.formats.chat.rig import HARMONY, KIMI_CALL, MISTRAL_CALL, NOW, TIDE, calling, examined, template
from tests.formats.models import chat, say

QUESTION = say("user", "When?")
LATE = "{%% if m.role == 'system' and not loop.first %%}%s{%% endif %%}"
HOISTING = "{% for m in messages if m.role == 'system' %}{{ m.content }};{% endfor %}"
SYSTEM_HABITS = {
    "keeps": template(),
    "drops": template(each=LATE % "{% continue %}"),
    "raises": template(each=LATE % "{{ raise_exception('No.') }}"),
    "hoists": template(before=HOISTING, each="{% if m.role == 'system' %}{% continue %}{% endif %}"),
}


def prompt(model, *messages, tools=(TIDE,), **fields):
    return model.render(chat(*messages, tools=list(tools), **fields)).text


def agent_turns():
    """Each ends with a system message, as Claude Code's do."""
    turns = [
        [say("system", "Be brief."), QUESTION],
        calling("call00001"),
        [say("assistant", "Noon."), say("user", "Thanks.")],
    ]
    ended = [[*turn, say("system", f"{900 - number} tokens left")] for number, turn in enumerate(turns)]
    return list(itertools.accumulate(ended))


@pytest.mark.parametrize("habit", SYSTEM_HABITS)
def test_a_late_system_message_reaches_the_model_and_each_prompt_extends_the_last(habit):  # Field case 19
    model = examined(SYSTEM_HABITS[habit])
    prompts = [prompt(model, *messages) for messages in agent_turns()]
    assert model.habits.late_system == habit
    assert re.findall(r"(\d+) tokens left", prompts[-1]) == ["900", "899", "898"]
    assert all(later.startswith(earlier) for earlier, later in itertools.pairwise(prompts))
    assert ("system:900" in prompts[0]) is (habit == "keeps")


def test_folding_is_a_choice_for_each_model():
    model = examined(template(), late_system_messages=("Fold", "org/b = keep"))
    request = chat(QUESTION, say("system", "Note."))
    assert "user:When?\n\nNote.</s>" in model.render(request).text
    request.model = "org/b"
    assert "system:Note." in model.render(request).text
    assert request.messages == [QUESTION, say("system", "Note.")]


@pytest.mark.parametrize(
    ("roles", "expected"),
    [
        ("system developer user", "system:0\n\n1 user:2"),
        ("user assistant system developer user", "user:0 assistant:1 user:2\n\n3\n\n4"),
        ("user assistant system", "user:0 assistant:1 user:2"),
        ("user assistant system assistant user", "user:0 assistant:1 user:2 assistant:3 user:4"),
    ],
)
def test_where_a_system_message_is_folded(roles, expected):
    messages = [say(role, str(number)) for number, role in enumerate(roles.split())]
    text = prompt(examined(SYSTEM_HABITS["raises"]), *messages, tools=())
    assert " ".join(re.findall(r"<\|turn\|>([^<]*)</s>", text)) == expected


def test_a_template_with_no_system_role_gets_it_in_the_first_turn():
    model = examined(template(each="{% if m.role == 'system' %}{{ raise_exception('No.') }}{% endif %}"))
    assert "user:Be brief.\n\nWhen?" in prompt(model, say("system", "Be brief."), QUESTION)


def test_malformed_arguments_are_rendered_safely_and_counted():  # Field case 6
    history = [*calling("a", arguments='{"path": "sr'), *calling("b", arguments=""), *calling("c")]
    rendered = examined(template()).render(chat(QUESTION, *history, say("user", "try again"), tools=[TIDE]))
    assert (rendered.text.count('"arguments": {}'), rendered.repaired_calls) == (2, 1)


def test_parallel_calls_become_a_sequence_where_the_template_takes_one():
    model = examined(
        template(each="{% if m.tool_calls | length > 1 %}{{ raise_exception('One.') }}{% endif %}")
    )
    calls, first, second = calling("a", "b")
    assert prompt(model, QUESTION, calls, second, first) == prompt(
        model, QUESTION, *calling("a"), *calling("b")
    )


def test_calls_are_written_into_the_text_where_the_template_omits_them():
    text = prompt(examined(template(call=""), ["<|tool_call_start|>"]), QUESTION, *calling("a"))
    assert 'assistant:<|tool_call_start|>[tide(port="Brest")]<|tool_call_end|></s>' in text


@pytest.mark.parametrize(
    ("call", "shape"), [(MISTRAL_CALL, "[A-Za-z0-9]{9}"), (KIMI_CALL, r"functions\.tide:[01]")]
)
def test_foreign_ids_take_the_models_shape_on_every_turn(call, shape):
    model = examined(template(call + "#{{ c.id }}#"))
    history = [QUESTION, *calling("toolu_01", "call_0123456789")]
    text = prompt(model, *history)
    ids = re.findall(f"#({shape})#", text)
    assert len(set(ids)) == 2
    assert ids == re.findall(f"tool({shape}):result", text)
    assert prompt(model, *history, *calling("c")).startswith(text)


def test_harmony_keeps_reasoning_and_every_call_across_tool_turns():
    text = prompt(examined(HARMONY), QUESTION, *calling("a", "b", said=[Reasoning("Hm."), Text("Looking.")]))
    assert "analysis<|message|>Hm.\n\nLooking.<|end|>" in text
    assert text.count("to=functions.tide") == 2


def test_a_tool_needs_no_description():
    assert " now<|end|>" in prompt(examined(HARMONY), QUESTION, tools=[NOW])


@pytest.mark.parametrize(
    ("effort", "word"), [(None, "medium"), ("high", "high"), ("minimal", "low"), ("none", "low")]
)
def test_harmony_takes_a_reasoning_effort(effort, word):
    text = prompt(examined(HARMONY), QUESTION, tools=(), templating=Templating(reasoning_effort=effort))
    assert f"Reasoning: {word}<" in text
    assert text.endswith("final<|message|>") is (effort == "none")


def test_results_take_the_order_and_the_names_of_their_calls():
    model = examined(template(each="{{ m.name }}"))
    calls, first, second = calling("a", "b")
    text = prompt(model, QUESTION, calls, second, first)
    assert re.findall(r"tide<\|turn\|>tool\w:result of (\w)", text) == ["a", "b"]


@pytest.mark.parametrize(("calls", "results"), [("aba", "aba"), ("ab", "xb"), ("ab", "bba")])
def test_results_whose_ids_are_unclear_keep_their_places(calls, results):
    answers = [Message("tool", [Text(f"#{at}")], tool_call_id=id) for at, id in enumerate(results)]
    text = prompt(examined(template()), QUESTION, calling(*calls)[0], *answers)
    assert re.findall(r"#(\d)", text) == [*"012"][: len(results)]


@pytest.mark.parametrize("parts", [[Reasoning("Let me")], [Text("")], []])
def test_a_turn_that_said_nothing_is_left_out_where_the_template_refuses_it(parts):
    refusing = template(
        each="{% if not m.content and not m.tool_calls %}{{ raise_exception('') }}{% endif %}"
    )
    messages = [QUESTION, Message("assistant", parts), say("user", "Go on.")]
    assert prompt(examined(refusing), *messages) == prompt(examined(refusing), *messages[::2])
    assert "assistant:</s>" in prompt(examined(template()), *messages)


@pytest.mark.parametrize("role", ["human", "tool"])
def test_a_message_that_the_template_would_drop_is_refused(role):
    knowing = "{% if m.role not in ['user', 'assistant', 'ipython'] %}{% continue %}{% endif %}"
    model = examined(template(each=knowing))
    assert "ipython:12:04" in prompt(model, QUESTION, say("ipython", "12:04"))
    with pytest.raises(InvalidRequest, match=f"drops messages with the role '{role}'"):
        prompt(model, QUESTION, say("ipython", "12:04"), say(role, "When?"))


@pytest.mark.parametrize("ending", [calling("a"), [say("assistant", "At")]])
def test_a_system_prompt_that_the_template_writes_only_before_a_question_is_kept(ending):
    each = (
        "{% if m.role == 'system' %}{% continue %}{% elif loop.last and m.role == 'user' "
        "and messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}"
    )
    earlier = [say("system", "Be brief."), say("user", "Hi."), say("assistant", "Hello.")]
    text = prompt(examined(template(each=each)), *earlier, QUESTION, *ending)
    assert "user:Hi.</s><|turn|>assistant:Hello.</s><|turn|>user:Be brief.\n\nWhen?</s>" in text


@pytest.mark.parametrize(("said", "refused"), [("{", True), ('{"a": [1], "b":', True), ("As JSON:", False)])
def test_a_prefill_may_not_begin_the_value_that_a_constraint_begins(said, refused):
    continuing = Templating(add_generation_prompt=False, continue_final_message=True)
    fields = {"tools": (), "templating": continuing, "constraint": Constraint("json_schema", "{}")}
    with pytest.raises(InvalidRequest, match="begins a JSON value") if refused else contextlib.nullcontext():
        assert prompt(examined(template()), QUESTION, say("assistant", said), **fields).endswith(said)
