import json
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from herder.core.errors import InvalidRequest
from herder.core.prompt import pack_ids
from herder.core.request import MediaRef, Message, Reasoning, Templating, Text, Tool, ToolCall, ToolChoice
from herder.formats.markup import Mark, Markup
from tests.formats.models import byte_level, chat, load, say, sentencepiece, write_model

MARKS = {kind: Mark(f"<{kind}>", f"[<{kind}>]", f"<{kind}>") for kind in ("image", "video")}
MARKUP = Markup(MARKS, ["<row>"])
TOKENS = ["<image>", "<video>", "<row>"]
IMAGE, VIDEO = MediaRef("image", "a"), MediaRef("video", "b")
STRINGS = "{% for m in messages %}{{ m.role + ':' + m.content }};{% endfor %}"
VIDEOS_FIRST = (
    "{% for m in messages %}{% for kind in ['video', 'image', 'text'] %}"
    "{% for p in m.content if p.type == kind %}{{ p.text or '<' + kind + '>' }}{% endfor %}"
    "{% endfor %}{% endfor %}"
)
EVERYTHING = (
    "{{ tools | tojson }}{{ extra }}{% for m in messages %}{{ m.name }}{{ m.reasoning_content }}"
    "{{ m.content + '' }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}{% endfor %}"
)


class Filling(NamedTuple):
    body: object
    lead: str = ""
    trail: str = ""


def model(folder, template, source=byte_level):
    tokenizer = Tokenizer.from_str(source())
    tokenizer.add_special_tokens(TOKENS)
    config = {"vision_config": {}, "image_token_index": tokenizer.token_to_id("<image>")}
    return load(write_model(folder, tokenizer.to_str(), {"config.json": config}, chat_template=template))


def token(format, text):
    return format.tokenizer.added_tokens[text]


def filled(format, request, markup=MARKUP):
    """Item n becomes n + 1 rows."""
    rows = [Filling(pack_ids([token(format, "<row>")] * (n + 1))) for n in range(len(request.media()))]
    return format.draft(request, markup).fill(rows)


@pytest.fixture(scope="module", params=[byte_level, sentencepiece])
def strings(request, tmp_path_factory):
    return model(tmp_path_factory.mktemp("model"), STRINGS, request.param)


def test_a_template_of_strings_gets_the_anchor_in_the_text(strings):
    draft = strings.draft(chat(Message("user", [Text("a"), IMAGE, Text("b")])), MARKUP)
    prompt, (offset,) = draft.fill([Filling(pack_ids([token(strings, "<row>")] * 2), "Hel", "lo")])
    assert prompt.ids == strings.tokenizer.encode("user:a\n[Hel<row><row>lo]\nb;")
    assert prompt.ids.index(token(strings, "<row>")) == offset


def test_items_follow_a_template_that_reorders_them(tmp_path):
    format = model(tmp_path, VIDEOS_FIRST)
    prompt, offsets = filled(
        format, chat(Message("user", [Text("Hello"), IMAGE, VIDEO, MediaRef("image", "c")]))
    )
    assert offsets == [2, 0, 3]
    assert format.tokenizer.decode(prompt.ids, False) == "<row>" * 6 + "Hello"


def test_items_follow_their_results_into_the_order_of_the_calls(strings):
    calls = Message("assistant", [ToolCall(id, "look", "{}") for id in "ab"])
    results = [Message("tool", [MediaRef("image", id)], tool_call_id=id) for id in "ba"]
    _, (of_b, of_a) = filled(strings, chat(say("user", "Hello"), calls, *results))
    assert of_a < of_b


@given(st.lists(st.sampled_from([*TOKENS, "<", ">", "image", " ", "Hello", "\n"])).map("".join))
def test_typed_tokens_stay_the_same_text(strings, text):
    (prompt,) = strings.render(
        chat(say("user", text), templating=Templating(add_special_tokens=True)), MARKUP
    )
    assert {token(strings, each) for each in TOKENS}.isdisjoint(prompt.ids)
    assert strings.tokenizer.decode(prompt.ids) == f"user:{text};"


def test_nothing_that_a_template_prints_becomes_a_placeholder(tmp_path):
    format = model(tmp_path, EVERYTHING)
    escaped = ToolCall("1", "f", '{"a": "\\u003cimage\\u003e"}')
    schema = {"type": "object", "properties": {"a": {"enum": ["<image>"]}}}
    request = chat(
        Message("user", [IMAGE], name="<image>"),
        Message("assistant", [Reasoning("<video>"), Text("<row>"), escaped]),
        tools=[Tool({"name": "f", "description": "<image>", "parameters": schema})],
        tool_choice=ToolChoice("required", ("f",)),
        templating=Templating(variables={"extra": ["<image>"]}),
    )
    prompt, _ = filled(format, request)
    assert [prompt.ids.count(token(format, each)) for each in TOKENS] == [0, 0, 1]
    assert format.tokenizer.decode(prompt.ids).count("<image>") == 5
    assert '"<image>"' in json.dumps(json.loads(prompt.constraint.value))


def test_a_placeholder_pieced_together_from_parts_takes_no_item(tmp_path):
    format = model(tmp_path, VIDEOS_FIRST)
    prompt, _ = filled(format, chat(Message("user", [Text("<ima"), Text("ge>"), IMAGE])))
    assert [prompt.ids.count(token(format, each)) for each in TOKENS] == [0, 0, 1]
    with pytest.raises(InvalidRequest, match="one placeholder for each"):
        filled(format, chat(Message("user", [Text("<ima"), IMAGE, Text("ge>")])))


@pytest.mark.parametrize(("template", "kinds"), [(STRINGS, ["image"]), (VIDEOS_FIRST, ["image", "video"])])
def test_an_unknown_models_anchors_are_learned(tmp_path, template, kinds):
    marks = model(tmp_path, template).probe_markup().marks
    assert {kind: mark.anchor for kind, mark in marks.items()} == {kind: f"<{kind}>" for kind in kinds}


def test_preprocessing_settings_tell_formats_apart(tmp_path):
    files = [{}, {"preprocessor_config.json": {"size": 1}}, {"preprocessor_config.json": {"size": 2}}]
    formats = [load(write_model(tmp_path / str(at), files=each)) for at, each in enumerate(files)]
    assert [bool(format.media_files) for format in formats] == [False, True, True]
    assert len({format.fingerprint for format in formats}) == 3
