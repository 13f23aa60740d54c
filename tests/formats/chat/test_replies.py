import re

import pytest

from herder.core.request import Constraint, Decoding, Templating, ToolChoice
from herder.formats.parts import PlainText
from tests.formats.chat.rig import (
    HARMONY,
    KIMI_CALL,
    MISTRAL_CALL,
    NOW,
    TIDE,
    Reply,
    calling,
    loaded,
    template,
)
from tests.formats.models import chat, completion, say

ARGS = '{"port": "Brest"}'
NAMED = f'{{"name": "tide", "arguments": {ARGS}}}'
CALL = f"<tool_call>{NAMED}</tool_call>"
TOOLS = [TIDE, NOW]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    sources = {
        "thinker": template(opening="<think>\n", before="{# </think> #}"),
        "mistral": template(MISTRAL_CALL),
        "kimi": template(KIMI_CALL),
        "harmony": HARMONY,
    }
    return {name: loaded(tmp_path_factory.mktemp(name), source) for name, source in sources.items()}


@pytest.mark.parametrize("batch", [1, 3, 1000])
def test_a_reply_is_divided_and_its_reasoning_counted(models, batch):
    model = models["thinker"]
    reply = Reply(model, chat(tools=TOOLS), f"the quick fox</think>\n\nHello\n{CALL}{CALL}", batch=batch)
    assert reply.parts == [("reasoning", "the quick fox"), ("text", "Hello"), ("tide", ARGS), ("tide", ARGS)]
    assert reply.reason == "tool_calls"
    assert reply.reasoning_tokens == len(model.tokenizer.encode("the quick fox</think>"))
    assert len(set(reply.ids)) == 2


@pytest.mark.parametrize("text", [CALL[:-20], CALL + CALL[:-20], CALL])
def test_the_token_limit_is_reported_whatever_came_before_it(models, text):  # Field case 3
    assert Reply(models["thinker"], chat(tools=TOOLS), "</think>" + text, "length").reason == "length"


def test_a_call_cut_by_a_stop_string_is_not_reported_as_made(models):
    request = chat(tools=TOOLS, decoding=Decoding(stop=("est",)))
    assert Reply(models["thinker"], request, "</think>" + CALL).reason == "stop"


def test_a_thought_that_the_prompt_opened_is_never_the_answer(models):  # Field case 9
    assert Reply(models["thinker"], chat(), "First I should", "length").parts == [
        ("reasoning", "First I should")
    ]


@pytest.mark.parametrize("stop", ["NEVER_APPEARS_HERE", "</think>No", "m<x"])
def test_a_stop_string_that_never_comes_changes_nothing(models, stop):  # Field case 10
    reply = Reply(models["thinker"], chat(decoding=Decoding(stop=(stop,))), "hm</think>Yes")
    assert reply.parts == [("reasoning", "hm"), ("text", "Yes")]


@pytest.mark.parametrize(("said", "kind"), [("<think>So", "reasoning"), ("<think>Hm</think>So", "text")])
def test_a_continued_message_goes_on_where_it_stopped(models, said, kind):
    templating = Templating(add_generation_prompt=False, continue_final_message=True)
    request = chat(say("user", "Hi"), say("assistant", said), templating=templating)
    assert Reply(models["thinker"], request, " it is").parts == [(kind, " it is")]


def test_special_tokens_reach_the_parser_but_not_the_client_or_its_stop_strings(models):
    request = chat(tools=TOOLS, decoding=Decoding(stop=("[",)))
    reply = Reply(models["mistral"], request, f"a[ARGS]<|turn|>b[TOOL_CALLS]tide[ARGS]{ARGS}")
    assert reply.parts == [("text", "ab"), ("tide", ARGS)]
    assert re.fullmatch("[A-Za-z0-9]{9}", reply.ids[0])
    assert Reply(models["mistral"], chat(), "a[TOOL_CALLS]b").parts == [("text", "ab")]


def test_kimis_ids_count_on_from_the_history_and_differ_between_choices(models):
    call = f"<|tool_call_begin|>functions.tide:0<|tool_call_argument_begin|>{ARGS}<|tool_call_end|>"
    history = [say("user", "Hi"), *calling("functions.tide:4")]
    assert Reply(models["kimi"], chat(*history, tools=TOOLS), call * 2).ids == [
        "functions.tide:5",
        "functions.tide:6",
    ]
    replies = [Reply(models["kimi"], chat(*history, tools=TOOLS, n=2), call * 2, choice=at) for at in (0, 1)]
    assert len({id for reply in replies for id in reply.ids}) == 4


def test_nothing_is_parsed_where_nothing_can_be_found(models):
    for model, request in ((models["mistral"], chat()), (models["thinker"], completion("Hi"))):
        assert type(model.reader(request, model.render(request)[0], 0, None)._parts) is PlainText


def test_no_call_is_made_under_tool_choice_none(models):
    reply = Reply(models["thinker"], chat(tools=TOOLS, tool_choice=ToolChoice("none")), "</think>" + CALL)
    assert (reply.parts, reply.reason) == ([("text", CALL)], "stop")


def test_the_choice_ends_at_a_second_call_if_parallel_calls_are_off(models):
    request = chat(tools=TOOLS, tool_choice=ToolChoice(parallel=False))
    reply = Reply(models["thinker"], request, "</think>" + CALL * 2 + "More", "length")
    assert (reply.parts, reply.reason) == ([("tide", ARGS)], "tool_calls")


@pytest.mark.parametrize("name", ["thinker", "mistral", "harmony"])
@pytest.mark.parametrize(
    ("choice", "text"),
    [
        (ToolChoice("required", ("tide",)), ARGS),
        (ToolChoice("required"), f"[ {NAMED} ]"),
        (ToolChoice("required", parallel=False), NAMED),
    ],
)
def test_a_forced_reply_is_a_call(models, name, choice, text):
    reply = Reply(models[name], chat(tools=TOOLS, tool_choice=choice), text)
    assert (reply.parts, reply.reason) == ([("tide", ARGS)], "tool_calls")


def test_an_engine_may_let_the_model_think_before_it_applies_the_constraint(models):
    request = chat(tools=TOOLS, tool_choice=ToolChoice("required", ("tide",)))
    reply = Reply(models["thinker"], request, f"<think>say {{}}</think>{ARGS}")
    assert reply.parts == [("reasoning", "say {}"), ("tide", ARGS)]


@pytest.mark.parametrize(
    ("name", "ending"), [("thinker", "<think>\n\n</think>\n\n"), ("harmony", "final<|message|>")]
)
@pytest.mark.parametrize("tools", [[], TOOLS])
def test_a_structured_answer_is_never_a_thought(models, name, ending, tools):
    answer = '{"name": "<think>", "b": [{}]}'
    reply = Reply(models[name], chat(tools=tools, constraint=Constraint("json_object")), answer)
    assert reply.prompt.text.endswith(ending)
    assert (reply.parts, reply.reason) == ([("text", answer)], "stop")


def test_harmony(models):
    model = models["harmony"]
    thought = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
    call = f"{thought}<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{ARGS}<|call|>"
    reply = Reply(model, chat(tools=TOOLS), call)
    assert (reply.parts, reply.reason) == ([("reasoning", "hm"), ("tide", ARGS)], "tool_calls")
    assert Reply(model, chat(), f"{thought}<|channel|>final<|message|>Noon.").parts[1:] == [("text", "Noon.")]
    assert not Reply(model, chat(), call).ids
    assert model.tokenizer.added_tokens["<|call|>"] in model.eos_token_ids


@pytest.mark.parametrize(("opening", "effort"), [("<think>\n\n</think>\n\n", None), ("", "none")])
def test_with_thinking_off_an_answer_may_mention_the_marker(tmp_path, opening, effort):
    model = loaded(tmp_path, template(opening=opening, before="{# <think></think> #}"))
    request = chat(templating=Templating(reasoning_effort=effort))
    assert Reply(model, request, "It writes <think> first").parts == [("text", "It writes <think> first")]
    assert Reply(model, request, "<think>hm</think>Yes").parts == [("reasoning", "hm"), ("text", "Yes")]
