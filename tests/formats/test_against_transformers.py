import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from herder.core.errors import InvalidRequest
from herder.core.request import Message, Reasoning, Templating, Text, Tool, ToolCall
from herder.formats.templating.template import ChatTemplate
from herder.formats.tokenizing.probes import probe_texts
from tests.formats.models import SPECIALS, byte_level, chat, load, sentencepiece, wordpiece, write_model

pytestmark = pytest.mark.slow

# Field case 13
WEATHER = {
    "name": "weather",
    "description": "it's <5 °C",
    "parameters": {
        "type": "object",
        "properties": {
            "zeta": {"type": "string", "description": 'A "city" & more'},
            "alpha": {"type": "integer", "description": "Days"},
        },
        "required": ["zeta"],
    },
}
ARGUMENTS = {"zeta": "Zürich", "alpha": 2}
CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
SYSTEM = {"role": "system", "content": "Be brief.\n"}
USER = {"role": "user", "content": " How cold is it? 값 <b> "}
ANSWER = {"role": "assistant", "content": "It is  3 °C. "}
RESULT = {"role": "tool", "content": '{"degrees": 3}', "tool_call_id": "call00001", "name": "weather"}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
THINKING = {"reasoning_content": "I should look."}
CONVERSATIONS = {
    "plain": ([USER], None, {}),
    "system": ([SYSTEM, USER], None, {}),
    "turns": ([SYSTEM, USER, ANSWER | THINKING, USER], None, {}),
    "disorder": ([USER, USER, SYSTEM], None, {}),
    "closed": ([USER, ANSWER], None, {"add_generation_prompt": False}),
    "continued": ([USER, ANSWER], None, {"add_generation_prompt": False, "continue_final_message": True}),
    "no thinking": ([USER], None, {"variables": {"enable_thinking": False}}),
    "tools": ([SYSTEM, USER], [WEATHER], {}),
    "result": ([USER, CALLING | THINKING, RESULT], [WEATHER], {}),
    "null content": ([USER, CALLING | {"content": None}, RESULT, ANSWER, USER], [WEATHER], {}),
    "two calls": (
        [USER, CALLING | {"content": "Wait.", "tool_calls": [CALL, CALL]}, RESULT, RESULT],
        [WEATHER],
        {},
    ),
}


def auto_tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def our_message(fields):
    parts = [Reasoning(fields["reasoning_content"])] if "reasoning_content" in fields else []
    parts += [] if fields["content"] is None else [Text(fields["content"])]
    parts += [ToolCall(call["id"], "weather", json.dumps(ARGUMENTS)) for call in fields.get("tool_calls", [])]
    return Message(fields["role"], parts, fields.get("name"), fields.get("tool_call_id"))


def their_prompt(reference, source, messages, tools, options):
    try:
        return reference.apply_chat_template(
            messages,
            tools=tools and [{"type": "function", "function": tool} for tool in tools],
            chat_template=source,
            tokenize=False,
            add_generation_prompt=options.add_generation_prompt,
            continue_final_message=options.continue_final_message,
            **options.variables or {},
        )
    except Exception:
        return None


def as_the_template_wants(fields, style):
    """`transformers` leaves these two choices to its caller."""
    if "tool_calls" in fields and style.arguments_as_text:
        call = CALL | {"function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}
        fields = fields | {"tool_calls": [call] * len(fields["tool_calls"])}
    return fields | {"content": ""} if fields["content"] is None and style.calls_need_content else fields


def test_every_public_template_renders_as_in_transformers(shared_data, tmp_path):
    reference = auto_tokenizer(write_model(tmp_path))
    paths = sorted((shared_data / "templates").glob("*.jinja"))
    assert len(paths) >= 55
    rendered = 0
    for path in paths:
        source = path.read_text()
        template = ChatTemplate(source, reference.special_tokens_map, path.name)
        for name, (messages, tools, fields) in CONVERSATIONS.items():
            options = Templating(**fields)
            try:
                ours = template.render(
                    list(map(our_message, messages)), list(map(Tool, tools or [])), options
                )
            except InvalidRequest:
                ours = None
            as_sent = their_prompt(reference, source, messages, tools, options)
            adapted = [as_the_template_wants(message, template.style) for message in messages]
            assert ours == their_prompt(reference, source, adapted, tools, options), (path.name, name)
            # Adapting may only rescue a conversation that failed, or whose arguments were printed as Python.
            assert as_sent in (ours, None) or "{'zeta': 'Z" in as_sent, (path.name, name)
            rendered += ours is not None
    assert rendered > 0.85 * len(paths) * len(CONVERSATIONS)


def test_no_public_template_loses_or_garbles_a_message_of_several_texts(shared_data):
    for path in (shared_data / "templates").glob("*.jinja"):
        template = ChatTemplate(path.read_text(), {"bos_token": "<s>", "eos_token": "</s>"}, path.name)
        messages = [our_message(each) for each in (SYSTEM, USER, CALLING, RESULT, ANSWER, USER)]
        for message in messages:
            message.parts.append(Text(f"{message.role}-one"))
        try:
            whole = template.render(messages, [Tool(WEATHER)], Templating())
        except InvalidRequest:
            continue
        assert "'type': 'text'" not in whole, path.name
        assert '"type": "text"' not in whole, path.name
        assert whole.count("user-one") == 2, path.name


def assert_same_ids(tokenizer, reference, texts):
    for text in texts:
        assert list(tokenizer.encode(text)) == reference.encode(text, add_special_tokens=False), text[:80]
        ids = reference.encode(text)
        assert list(tokenizer.encode(text, True)) == ids
        assert tokenizer.decode(ids) == reference.decode(ids, True, clean_up_tokenization_spaces=False)


def test_smollm(smollm):
    model, reference = load(smollm), auto_tokenizer(smollm)
    assert (model.tokenizer.encoder_name, model.tokenizer.vocab_size) == ("fastokens, cached", len(reference))
    assert (model.eos_token_ids, model.context_length) == ({2}, 8192)
    for name in ("plain", "system", "turns", "disorder"):
        messages = CONVERSATIONS[name][0]
        (prompt,) = model.render(chat(*map(our_message, messages)))
        assert (
            list(prompt.ids)
            == reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        )
    characters = [chr(code) for code in range(0, sys.maxunicode, 23) if not 0xD800 <= code < 0xE000]
    long_runs = [" " * 200_000 + "a", "a" * 200_000, "\n " * 100_000]
    texts = [*probe_texts(list(model.tokenizer.added_tokens)), "'s ".join(characters), *long_runs]
    assert_same_ids(model.tokenizer, reference, texts)

    @given(st.text())
    def check(text):
        assert_same_ids(model.tokenizer, reference, [text])

    check()


def test_minilm(minilm):
    tokenizer = load(minilm).tokenizer
    assert_same_ids(tokenizer, auto_tokenizer(minilm), probe_texts(list(tokenizer.added_tokens)))


ADDED = {"9000": {"content": "<new>", "special": False, "lstrip": True, "normalized": False}}


@pytest.mark.parametrize(
    ("build", "model_type", "config"),
    [
        (sentencepiece, "llama", {"tokenizer_class": "LlamaTokenizer"}),
        (sentencepiece, "llama", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
        (sentencepiece, "llama", {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}),
        (sentencepiece, "llama", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": False}),
        (sentencepiece, "mistral", {"tokenizer_class": "LlamaTokenizer", "add_eos_token": True}),
        (sentencepiece, "phi3", {"tokenizer_class": "LlamaTokenizer"}),
        (byte_level, "llama", {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True}),
        (
            byte_level,
            "llama",
            {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True, "unk_token": "<unk>"},
        ),
        (byte_level, "llama", {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": ADDED}),
        (byte_level, "llama", {"pad_token": "<new>", "additional_special_tokens": ["Hello"]}),
        (wordpiece, "llama", {"tokenizer_class": "PreTrainedTokenizerFast"}),
    ],
)
def test_tokenizer_config_is_applied_as_in_transformers(tmp_path, build, model_type, config):
    folder = write_model(tmp_path, build(), {"config.json": {"model_type": model_type}}, **config)
    assert_same_ids(load(folder).tokenizer, auto_tokenizer(folder), probe_texts([*SPECIALS, "<new>"]))
