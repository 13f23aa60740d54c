import logging

import pytest

from herder.core.errors import SetupError, Unsupported
from herder.core.request import ToolChoice
from herder.formats.chat.checks import checks
from herder.formats.parsing.catalog import SYMPHONY_NAMES, thought_format, tool_format
from tests.formats.chat.rig import (
    HARMONY,
    JSON_CALL,
    KIMI_CALL,
    MISTRAL_CALL,
    TIDE,
    examined,
    loaded,
    template,
)
from tests.formats.models import TEMPLATE, chat

XML_CALL = (
    "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments.items() %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
ODD_CALL = "CALL {{ f.name }} WITH {{ f.arguments | tojson }}"


@pytest.mark.parametrize(
    ("source", "parser"),
    [
        (template(JSON_CALL), "qwen"),
        (template(JSON_CALL.replace("+", "~")), "qwen"),  # Field case 7
        (template(JSON_CALL.replace("'<tool_call>'", "'<tool' ~ '_call>'")), "qwen"),
        (template(XML_CALL), "qwen_xml"),
        (template(XML_CALL.replace("\n", "")), "qwen3_tagged_direct"),
        (template("<function={{ f.name }}>{{ f.arguments | tojson }}</function>"), "functionary_v31"),
        (template(MISTRAL_CALL), "mistral"),
        (template(KIMI_CALL), "kimik2"),
        (HARMONY, "harmony"),
    ],
)
def test_the_parser_that_reads_the_templates_call_is_chosen(source, parser):
    model = examined(source)
    assert (model.tool_parser, model.round_trips()) == (parser, True)


def test_markers_in_the_template_or_the_vocabulary_choose_the_rest():
    assert examined(template()).reasoning_parser is None
    assert examined(template(opening="<think>\n")).reasoning_parser == "base"
    assert examined(template(), ["[THINK]", "[/THINK]"]).reasoning_parser == "mistral"
    assert examined(template(call=""), ["<|tool_call_start|>"]).tool_parser == "lfm2"


def test_flags_win_and_a_wrong_one_is_reported():
    model = examined(template(), tool_call_parser=" Mistral ", reasoning_parser="deepseek_r1")
    assert (model.tool_parser, model.thought.starts_inside) == ("mistral", True)
    [problem] = [check.finding for check in checks(model) if not check.ok]
    assert "the parser mistral does not read" in problem


@pytest.mark.parametrize("flag", ["tool_call_parser", "reasoning_parser"])
@pytest.mark.parametrize("name", sorted(SYMPHONY_NAMES))
def test_under_symphony_a_familys_name_chooses_both_parsers(flag, name):
    model = examined(template(opening="<think>"), parser="symphony", **{flag: name})
    assert model.thought == thought_format(name)
    assert model.tools.syntaxes == getattr(tool_format(name), "syntaxes", ())


@pytest.mark.parametrize(
    ("parser", "tools", "reasoning", "chosen"),
    [
        ("legacy", "k2_horizon", None, ("k2_horizon", "base")),
        ("symphony", None, None, ("qwen", "base")),
        ("symphony", "hf", "HF", ("qwen", "base")),
        ("symphony", "mistral", None, ("mistral", "base")),
        ("symphony", None, "passthrough", ("qwen", "passthrough")),
        ("symphony", "glm", "kimi", ("glm", "kimi")),
    ],
)
def test_any_other_name_chooses_only_its_own_parser(parser, tools, reasoning, chosen):
    source = template(opening="<think>")
    model = examined(source, parser=parser, tool_call_parser=tools, reasoning_parser=reasoning)
    assert (model.tool_parser, model.reasoning_parser) == chosen


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tool_call_parser": "qwem"}, "--tool-call-parser.*'qwem'"),
        ({"reasoning_parser": "x"}, "--reasoning-parser.*deepseek_r1"),
        ({"late_system_messages": ("m=hoist",)}, "--late-system-messages"),
    ],
)
def test_an_unknown_choice_is_refused(settings, cause):
    with pytest.raises(SetupError, match=cause):
        examined(template(), **settings)


def test_loading_complains_if_no_parser_reads_the_calls(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "herder.formats"):
        loaded(tmp_path, template())
        loaded(tmp_path, template(ODD_CALL))
    fine, complaint = caplog.records
    assert (fine.levelname, complaint.levelname) == ("INFO", "WARNING")
    assert "no parser reads them back" in complaint.getMessage()


def test_tools_that_the_template_would_drop_are_refused():
    model = examined(TEMPLATE)
    with pytest.raises(Unsupported, match="does not show tools") as refusal:
        model.render(chat(tools=[TIDE]))
    assert refusal.value.param == "tools"
    assert model.render(chat(tools=[TIDE], tool_choice=ToolChoice("none"))) == model.render(chat())


def test_a_template_that_rewrites_earlier_turns_is_noticed():
    assert examined(template()).habits.rewrites_at is None
    assert examined(template(before="{{ messages | length }}")).habits.rewrites_at == "a tool's result"
