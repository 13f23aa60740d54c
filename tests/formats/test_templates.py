import pytest

from herder.core.errors import InvalidRequest, SetupError, Unsupported
from herder.core.request import MediaRef, Message, Reasoning, Templating, Text, Tool, ToolCall
from herder.formats.templating.template import ChatTemplate
from tests.formats.models import chat, load, say, write_model

EACH = "{%% for m in messages %%}%s{%% endfor %%}"
STRINGS = EACH % "{{ m.role + ':' + m.content }};"
PARTS = EACH % "{% for part in m.content %}{{ part.text }}{% endfor %};"
EITHER = EACH % "{{ m.content if m.content is string else m.content | map(attribute='text') | join }};"
CALLS = "{%% for m in messages %%}{%% for call in m.tool_calls %%}%s{%% endfor %%}{%% endfor %%}"
CONTINUE = {"add_generation_prompt": False, "continue_final_message": True}


def render(source, *messages, tools=(), **options):
    template = ChatTemplate(source, {"bos_token": "<s>"}, "the template")
    return template.render(list(messages) or [say("user", "Hi")], list(tools), Templating(**options))


@pytest.mark.parametrize(
    ("source", "one", "two"),
    [
        (STRINGS, "user:a;", "user:a\nb;"),
        (EACH % "{{ m.content }};", "a;", "a\nb;"),
        (PARTS, "a;", "ab;"),
        (EITHER, "a;", "ab;"),
    ],
)
def test_content_takes_the_form_that_the_template_reads(source, one, two):
    assert (render(source, say("user", "a")), render(source, say("user", "a", "b"))) == (one, two)


def test_the_form_of_content_is_learned_for_each_role():
    source = EACH % "{{ m.content | join(attribute='text') if m.role == 'user' else m.content }};"
    assert render(source, say("system", "a", "b"), say("user", "c", "d")) == "a\nb;cd;"


def test_developer_is_system_unless_the_template_knows_it():
    assert render(STRINGS, say("developer", "a")) == "system:a;"
    assert render(EACH % "{{ m.role == 'developer' }} {{ m.content }}", say("developer", "a")) == "True a"


# Field case 6
@pytest.mark.parametrize(
    "printed",
    [
        "{{ call.function.arguments | tojson }}",
        "{{ '' + call.function.arguments }}",
        "{{ call.function.arguments }}",
    ],
)
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"z": 1, "a": "é"}',) * 2,
        ('{"path": "sr', "{}"),
        ("", "{}"),
        ("[1]", "{}"),
        (r'{"a": "\ud83d"}', "{}"),
        ("[" * 10**5, "{}"),
    ],
    ids=["object", "cut", "empty", "list", "surrogate", "deep"],
)
def test_arguments_render_as_json_and_malformed_ones_as_empty(printed, arguments, expected):
    assert render(CALLS % printed, Message("assistant", [ToolCall("1", "read", arguments)])) == expected


def test_a_message_of_calls_alone_has_content_only_if_the_template_needs_it():
    message = Message("assistant", [ToolCall("1", "read", "{}")])
    arguments = CALLS % "{{ call.function.arguments | tojson }}"
    assert render(EACH % "{{ m.content is defined }}" + arguments, message) == "False{}"
    assert render(STRINGS + arguments, message) == "assistant:;{}"


# Field case 13
def test_tools_keep_their_key_order_spacing_and_characters():
    tool = Tool({"name": "t", "description": "it's <5 °C", "parameters": {"zeta": 1, "alpha": 2}})
    assert render("{{ tools[0] | tojson }}", tools=[tool]) == (
        '{"type": "function", "function": '
        '{"name": "t", "description": "it\'s <5 °C", "parameters": {"zeta": 1, "alpha": 2}}}'
    )
    assert render("{{ tools is none }}") == "True"


def test_reasoning_and_names_reach_the_template():
    message = Message("tool", [Reasoning("hm"), Text("a")], name="n", tool_call_id="1")
    assert render(EACH % "{{ m.reasoning_content }} {{ m.name }} {{ m.tool_call_id }}", message) == "hm n 1"


def test_variables_and_reasoning_effort():
    source = "{{ bos_token }} {{ mood }} {{ reasoning_effort }} {{ enable_thinking }}"
    assert render(source, variables={"mood": "calm"}) == "<s> calm  "
    assert render(source, reasoning_effort="none") == "<s>  none False"
    assert render(source, reasoning_effort="low", variables={"enable_thinking": False}) == "<s>  low False"
    assert render("{{ thinking }}", reasoning_effort="high") == "True"
    with pytest.raises(InvalidRequest, match="cannot set 'messages'"):
        render(source, variables={"messages": []})


def test_the_dialects_extensions():
    source = (
        "{% set seen = namespace(count=0) %}{% for x in range(5) %}\n"
        "  {% if x == 2 %}{% break %}{% endif %}{% set seen.count = seen.count + 1 %}"
        "{% generation %}{{ loop.index }}{% endgeneration %}{% endfor %}"
        " {{ seen.count }} {{ dict(a=1) | tojson(separators=(',', ':')) }} {{ strftime_now('%Y') | length }}"
    )
    assert render(source) == '12 2 {"a":1} 4'


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.append(1) }}",
        "{{ messages[0].update(a=1) }}",
        "{{ dict.update(messages[0], a=1) }}",
        "{{ messages[0].__class__.__mro__ }}",
        "{{ namespace(__html__=1) }}",
    ],
)
def test_a_template_cannot_change_or_escape_its_input(source):
    with pytest.raises(InvalidRequest):
        render(source)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (STRINGS, "user:a;assistant:It is "),
        (PARTS, "a;It is "),
        (EACH % "{{ m.content | trim }};", "a;It is"),
    ],
)
def test_a_final_message_is_continued(source, expected):
    assert render(source, say("user", "a"), say("assistant", "It is "), **CONTINUE) == expected


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", {}, "Roles must alternate"),
        ("{{ 1 // 0 }}", {}, "by zero"),
        ("nothing", CONTINUE, "drops its text"),
        (STRINGS, {"continue_final_message": True}, "add_generation_prompt"),
    ],
)
def test_a_refusal_names_its_cause(source, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        render(source, **options)


def test_media_is_refused():
    with pytest.raises(Unsupported, match="image"):
        render(EITHER, Message("user", [Text("a"), MediaRef("image", "data:")]))


def test_a_syntax_error_names_its_line():
    with pytest.raises(SetupError, match="not valid Jinja: line 2"):
        render("a\n{% if %}")


def test_a_model_without_a_template_refuses_chat(tmp_path):
    with pytest.raises(Unsupported, match="--chat-template"):
        load(write_model(tmp_path, chat_template=None)).render(chat())
