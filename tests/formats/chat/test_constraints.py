"""Constraints are checked with the built-in engine's own grammar compiler."""

import json

import pytest
from tokenizers import Tokenizer

from herder.core.errors import HerderError, InvalidRequest, Unsupported
from herder.core.request import Constraint, Tool, ToolChoice
from herder.formats.chat.constraints import constraint_for
from herder.formats.parsing.catalog import TOOL_FORMATS
from herder.worker.constraints import GrammarCompiler
from tests.formats.chat.rig import NOW, TIDE, examined, template
from tests.formats.models import EOS, byte_level, chat
from tests.formats.parsing.examples import grammar, stream

ROUTE = Tool(
    {
        "name": "route",
        "strict": True,
        "parameters": {
            "$schema": "https://json-schema.org/draft/2020-12/schema",
            "type": "object",
            "properties": {"default": {"$ref": "#/$defs/Miles"}, "then": {"$ref": "#"}},
            "required": ["default"],
            "additionalProperties": False,
            "$defs": {"Miles": {"type": "integer"}},
        },
    }
)
TOOLS = [TIDE, NOW, ROUTE]
BREST = {"name": "tide", "arguments": {"port": "Brest"}}
LEGS = {"name": "route", "arguments": {"default": 1, "then": {"default": 2}}}
ANSWER = Constraint("json_schema", '{"$ref": "#/$defs/N", "$defs": {"N": {"type": "integer"}}}')

CHOICES = [
    (ToolChoice("required", ("tide",)), None, [BREST["arguments"]], [{}, BREST]),
    (ToolChoice("required", ("now",)), None, [{}], [{"a": 1}]),
    (
        ToolChoice("required"),
        ANSWER,
        [[BREST, LEGS]],
        [[], 7, [{"name": "route", "arguments": {"default": "1"}}]],
    ),
    (ToolChoice("required", ("now", "route")), None, [[LEGS]], [[BREST]]),
    (ToolChoice("required", parallel=False), None, [BREST], [[BREST, BREST]]),
    (ToolChoice(), ANSWER, [[BREST], 7], ["seven"]),
    (ToolChoice("none"), ANSWER, [7], [[BREST]]),
]


@pytest.fixture(scope="module")
def allows():
    tokenizer = Tokenizer.from_str(byte_level())
    compiler = GrammarCompiler(byte_level(), tokenizer.get_vocab_size(), frozenset({EOS}))

    def allows(constraint, text):
        matcher = compiler.compile(constraint)
        try:
            for token in tokenizer.encode(text).ids:
                matcher.accept(token)
            return bool(matcher.allowed()[EOS])
        except HerderError:
            return False

    return allows


@pytest.mark.parametrize(("choice", "own", "good", "bad"), CHOICES)
def test_a_tool_choice_becomes_a_json_schema(allows, choice, own, good, bad):
    constraint = examined(template()).render(chat(tools=TOOLS, tool_choice=choice, constraint=own)).constraint
    assert constraint.kind == "json_schema"
    assert [allows(constraint, json.dumps(value)) for value in good + bad] == [True] * len(good) + [
        False
    ] * len(bad)


def test_ordinary_tools_need_no_constraint():
    assert examined(template()).render(chat(tools=[TIDE, NOW])).constraint is None


def strict_call(syntax, name, arguments):
    """What a model writes when it starts a call in its own way and the constraint takes over."""
    before, after = syntax.body.frame(name)
    empty = syntax.spell([(name, {})])
    if "{}" in empty:
        return empty.replace("{}", arguments)
    end = after + syntax.tail + syntax.close
    return empty.removesuffix(end) + before + arguments + end


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_strict_tool_is_held_to_its_schema_while_the_model_stays_free(allows, name):
    syntax = TOOL_FORMATS[name].syntax
    constraint = constraint_for(chat(tools=TOOLS), syntax)
    good = strict_call(syntax, "route", '{"default": 1}')
    assert stream(grammar(name), [good], tools=TOOLS) == [("route", '{"default": 1}', True)]
    assert allows(constraint, "No call is needed.")
    assert allows(constraint, f"Looking. {good}")
    assert allows(constraint, strict_call(syntax, "tide", '{"any": 1}'))
    assert not allows(constraint, strict_call(syntax, "route", '{"default": "1"}'))


@pytest.mark.parametrize(
    ("fields", "error", "cause"),
    [
        ({"tools": TOOLS, "constraint": Constraint("regex", "a")}, Unsupported, "regex constraint"),
        ({"tools": TOOLS, "constraint": Constraint("structural_tag", "{}")}, Unsupported, "strict tool"),
        ({"tools": TOOLS, "tool_choice": ToolChoice("required", ("x",))}, InvalidRequest, "names 'x'"),
        ({"tool_choice": ToolChoice("required")}, InvalidRequest, "no tool to call"),
    ],
)
def test_what_cannot_be_honoured_is_refused(fields, error, cause):
    with pytest.raises(error, match=cause):
        examined(template()).render(chat(**fields))
