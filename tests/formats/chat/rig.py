"""Small templates that can be bent in the ways that real ones differ, and a reader's results."""

from tokenizers import Tokenizer

from herder.core.job import JobEnd
from herder.core.request import Message, Text, Tool, ToolCall
from herder.formats.chat.harmony import chat_model
from herder.formats.chat.options import chat_options
from herder.formats.parsing.harmony import MARKERS
from herder.formats.templating.template import ChatTemplate
from herder.settings.gateway import ParserSettings
from tests.formats.models import EOS, Recording, byte_level, load, write_model

JSON_CALL = (
    """{{ '<tool_call>' + '{"name": "' + f.name + '", "arguments": ' + f.arguments | tojson }}}</tool_call>"""
)
MISTRAL_CALL = "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"
KIMI_CALL = (
    "<|tool_calls_section_begin|><|tool_call_begin|>functions.{{ f.name }}:0<|tool_call_argument_begin|>"
    "{{ f.arguments | tojson }}<|tool_call_end|><|tool_calls_section_end|>"
)
HARMONY = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}"
    "{% for t in tools or [] %} {{ t.function.name + t.function.description }}{% endfor %}<|end|>"
    "{% for m in messages %}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "{% if m.content and m.thinking %}{{ raise_exception('both') }}{% endif %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
    "{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)

TIDE = Tool(
    {
        "name": "tide",
        "description": "Gives the tides.",
        "parameters": {
            "type": "object",
            "properties": {"port": {"type": "string", "description": "A port."}},
            "required": ["port"],
        },
    }
)
NOW = Tool({"name": "now"})


def template(call=JSON_CALL, opening="", each="", before=""):
    return (
        before + "{% if tools %}<|turn|>tools {{ tools | tojson }}{% endif %}{% for m in messages %}"
        + each + "<|turn|>{{ m.role }}{{ m.tool_call_id }}:{{ m.content }}"
        + "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}</s>{% endfor %}"
        + "{% if add_generation_prompt %}<|turn|>assistant:" + opening + "{% endif %}"
    )  # fmt: skip


def examined(source, tokens=(), **settings):
    named_tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    return chat_model(
        ChatTemplate(source, named_tokens, "it"), chat_options(ParserSettings(**settings)), tokens
    )


def write_agent_model(folder, source):
    """Its markers are single tokens, special or not as in the real vocabularies."""
    tokenizer = Tokenizer.from_str(byte_level())
    tokenizer.add_special_tokens([each for each in ("[TOOL_CALLS]", "[ARGS]", *MARKERS) if each in source])
    tokenizer.add_tokens(
        [each for each in ("<think>", "</think>", "<tool_call>", "</tool_call>") if each in source]
    )
    return write_model(folder, tokenizer.to_str(), chat_template=source)


def loaded(folder, source, **settings):
    return load(write_agent_model(folder, source), **settings)


def calling(*ids, arguments='{"port": "Brest"}', said=()):
    calls = [ToolCall(id, "tide", arguments) for id in ids]
    results = [Message("tool", [Text(f"result of {id}")], tool_call_id=id) for id in ids]
    return [Message("assistant", [*said, *calls]), *results]


class Reply:
    def __init__(self, model, request, text, reason="stop", batch=1, choice=0):
        events = Recording()
        (self.prompt,) = model.render(request)
        reader = model.reader(request, self.prompt, choice, events)
        ids = [*model.tokenizer.encode(text), *([EOS] if reason == "stop" else [])]
        if all(reader.feed(ids[at : at + batch], None) for at in range(0, len(ids), batch)):
            reader.finish(JobEnd(reason))
        self.reason = events.ending.reason
        self.reasoning_tokens = reader.reasoning_tokens
        self.ids = [part.call_id for part in events.values("open") if part.call_id]
        self.parts = []
        for name, *values in events.events:
            if name == "open":
                self.parts.append((values[0].name or values[0].kind.value, ""))
            elif name == "delta":
                self.parts[-1] = (self.parts[-1][0], self.parts[-1][1] + values[0])
