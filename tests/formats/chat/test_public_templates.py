import itertools
import json
import re

import pytest

from herder.cli.main import main
from herder.core.errors import InvalidRequest
from herder.core.request import Message, Reasoning, Tool
from herder.formats.chat.checks import checks
from tests.formats.chat.rig import TIDE, calling, examined
from tests.formats.chat.test_history import agent_turns
from tests.formats.models import chat, say

pytestmark = pytest.mark.slow

# These change lists, or need variables and filters of their own.
BROKEN = {
    "Kimi-K2-Instruct",
    "Kimi-K2-Thinking",
    "MiroThinker",
    "fireworks-ai-llama-3-firefunction-v2",
    "llama-cpp-deepseek-r1",
}


@pytest.fixture(scope="module")
def models(shared_data):
    return {path.stem: examined(path.read_text()) for path in (shared_data / "templates").glob("*.jinja")}


def test_templates_round_trip_a_call_or_render_none_and_doctor_names_the_rest(models, shared_data, capsys):
    def renders_none(model):
        return not model.habits.call_text and not (model.habits.tools_error and model.tool_parser)

    rest = {name for name, model in models.items() if not (model.round_trips() or renders_none(model))}
    assert len(models) - len(rest) >= 45
    assert sum(model.round_trips() for model in models.values()) >= 42
    assert rest == BROKEN == {name for name, model in models.items() if not all(c.ok for c in checks(model))}
    for name in rest:
        assert main(["doctor", str(shared_data / "templates" / f"{name}.jinja")]) == 1
        assert "PROBLEM: the template fails on tools or calls" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "tools", "reasoning"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", "qwen", None),
        ("Qwen3.5-4B", "qwen_xml", "base"),
        ("ByteDance-Seed-OSS", "seed_oss", "seed_oss"),
        ("GLM-4.6", "glm47_moe", "base"),
        ("LFM2-8B-A1B", "lfm2", None),
        ("deepseek-ai-DeepSeek-V3.2", "deepseek32", "base"),
        ("deepseek-ai-DeepSeek-V4", "deepseek_v4", "base"),
        ("google-gemma-4-31B-it", "gemma4", "gemma4"),
        ("ibm-granite-granite-3.3-2B-Instruct", "granite", "granite"),
        ("meta-llama-Llama-3.1-8B-Instruct", "llama", None),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "mistral", "mistral"),
        ("openai-gpt-oss-120b", "harmony", "harmony"),
    ],
)
def test_the_parsers_chosen(models, name, tools, reasoning):
    assert (models[name].tool_parser, models[name].reasoning_parser) == (tools, reasoning)


def test_no_template_loses_a_late_system_message(models):  # Field case 19
    for name in models.keys() - BROKEN:
        model = models[name]
        turns = agent_turns()
        if not model.habits.shows_tools:
            turns = [[each for each in turn if each not in calling("call00001")] for turn in turns[::2]]
        tools = [TIDE] if model.habits.shows_tools else []
        prompts = [model.render(chat(*turn, tools=tools)).text for turn in turns]
        assert re.findall(r"(\d+) tokens left", prompts[-1]) == ["900", "899", "898"], name
        # Some templates rewrite earlier turns with or without such a message, as doctor reports.
        stable = {None: 3, "a user's turn after reasoned calls": 2}.get(model.habits.rewrites_at, 0)
        for earlier, later in itertools.pairwise(prompts[:stable]):
            assert later.startswith(earlier[: earlier.rindex("tokens left")]), name


def test_no_template_that_takes_tools_loses_a_parallel_call_or_fails_on_foreign_ids(models):
    history = calling("toolu_0123456789", "call_1")
    history[0].parts[1].arguments = json.dumps({"port": "Cork"})
    for name, model in models.items():
        if model.habits.shows_tools and name not in BROKEN:
            try:
                text = model.render(chat(say("user", "When?"), *history, tools=[TIDE])).text
            except InvalidRequest as error:
                pytest.fail(f"{name}: {error}")
            assert all(each in text for each in ("Brest", "Cork", "of toolu_0123456789", "of call_1")), name


def test_no_template_that_takes_tools_refuses_an_agents_turns(models):
    history = [say("user", "Rules."), say("user", "When?"), *calling("call00001"), say("user", "Hurry.")]
    tools = [TIDE, Tool({"name": "now", "parameters": {"type": "object"}})]
    for name, model in models.items():
        if model.habits.shows_tools and name not in BROKEN:
            text = model.render(chat(*history, tools=tools)).text
            assert all(each in text for each in ("Rules.", "When?", "Hurry.")), name


def test_no_template_that_takes_tools_loses_the_system_prompt_or_swaps_results(models):
    calls, first, second = calling("call00001", "call00002")
    history = [say("system", "Be brief."), say("user", "When?"), calls, second, first]
    for name, model in models.items():
        if model.habits.shows_tools and name not in BROKEN:
            text = model.render(chat(*history, tools=[TIDE])).text
            assert "Be brief." in text, name
            assert re.findall(r"result of call0000(\d)", text) == ["1", "2"], name


def test_no_template_refuses_the_turn_after_a_thought_that_was_cut_off(models):
    history = [say("user", "When?"), Message("assistant", [Reasoning("Let me")]), say("user", "Go on.")]
    for name in models.keys() - BROKEN:
        tools = [TIDE] if models[name].habits.shows_tools else []
        assert "Go on." in models[name].render(chat(*history, tools=tools)).text, name
