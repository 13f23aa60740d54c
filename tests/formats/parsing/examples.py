"""What each format's models write for `tide(port="Brest")`, and a way to parse text as a stream."""

import json

from herder.core.events import PartKind
from herder.core.request import Tool, ToolChoice
from herder.formats.parsing.catalog import thought_format, tool_format
from herder.formats.parsing.marked import MarkedGrammar
from herder.formats.parsing.parser import Parser
from herder.formats.parsing.parts import Toolbox

ARGS = '{"port":"Brest"}'
NAMED = f'{{"name":"tide","arguments":{ARGS}}}'
DSML = (
    '<｜DSML｜{0}{1}><｜DSML｜{0}invoke name="tide"><｜DSML｜{0}parameter name="port" string="true">Brest'
    "</｜DSML｜{0}parameter></｜DSML｜{0}invoke></｜DSML｜{0}{1}>"
)
XML = "<tool_call>\n<function=tide>\n<parameter=port>\nBrest\n</parameter>\n</function>\n</tool_call>"
GLM = "<tool_call>tide<arg_key>port</arg_key><arg_value>Brest</arg_value></tool_call>"

CALLS = [
    ("json", NAMED),
    ("json", f'[{{"name":"tide","parameters":{ARGS}}}]'),
    ("qwen", f"<tool_call>\n{NAMED}\n</tool_call>"),
    ("qwen_xml", XML),
    ("qwen_coder", XML),
    ("nemotron", XML),
    ("mistral", f"[TOOL_CALLS] [{NAMED}]"),
    ("mistral", f"[TOOL_CALLS]tide[ARGS]{ARGS}"),
    ("mistral", f"[TOOL_CALLS]tide[CALL_ID]a1b2c3d4e[ARGS]{ARGS}"),
    ("llama", f'<|python_tag|>{{"name":"tide","parameters":{ARGS}}}'),
    ("llama", f'{{"name":"tide","parameters":{ARGS}}}'),
    ("pythonic", '[tide(port="Brest")]'),
    (
        "deepseek",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>tide\n```json\n{ARGS}\n```"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "deepseek31",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>tide<｜tool▁sep｜>{ARGS}"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    ("deepseek32", DSML.format("", "function_calls")),
    ("deepseek_v4", DSML.format("", "tool_calls")),
    ("deepseek_v41", DSML.format(" ", "calls")),
    ("glm45_moe", "<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>Brest</arg_value>\n</tool_call>"),
    ("glm47_moe", GLM),
    ("hy_v4", f"<tool_calls>{GLM}</tool_calls>"),
    ("hy4", f"<tool_calls>{GLM}</tool_calls>".replace(">", ":opensource>")),
    ("ling", "<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>Brest</arg_value>\n</tool_call>"),
    ("iquest", GLM.replace("tool_call", "iquest_tool_call")),
    (
        "k2_horizon",
        "<ifm|tool_calls>\n<ifm|tool_call>tide\n<ifm|arg_key>port</ifm|arg_key>\n"
        "<ifm|arg_value>Brest</ifm|arg_value>\n</ifm|tool_call>\n</ifm|tool_calls>",
    ),
    ("qwen3_tagged", XML),
    ("qwen3_tagged_direct", XML.replace("\n", "")),
    (
        "dots3",
        '<dots_function_call>\n<invoke name="tide">\n<parameter name="port">\nBrest\n</parameter>\n'
        "</invoke>\n</dots_function_call>",
    ),
    ("minicpm5", '<function name="tide"><param name="port">Brest</param></function>'),
    ("minicpm5", '<function name="tide"><param name="port"><![CDATA[Brest]]></param></function>'),
    ("llama_nemotron", f"<TOOLCALL>[{NAMED}]</TOOLCALL>"),
    (
        "step3",
        '<｜tool_calls_begin｜><｜tool_call_begin｜>function<｜tool_sep｜><steptml:invoke name="tide">'
        '<steptml:parameter name="port">Brest</steptml:parameter></steptml:invoke>'
        "<｜tool_call_end｜><｜tool_calls_end｜>",
    ),
    (
        "kimik2",
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.tide:0<|tool_call_argument_begin|>{ARGS}"
        "<|tool_call_end|><|tool_calls_section_end|>",
    ),
    (
        "kimi_k3",
        '<|open|>tools<|sep|><|open|>call tool="tide" index="1"<|sep|>'
        '<|open|>argument key="port" type="string"<|sep|>Brest<|close|>argument<|sep|>'
        "<|close|>call<|sep|><|close|>tools<|sep|>",
    ),
    (
        "minimax_m2",
        '<minimax:tool_call><invoke name="tide"><parameter name="port">Brest</parameter></invoke>'
        "</minimax:tool_call>",
    ),
    (
        "minimax_m3",
        '§<tool_call>§<invoke name="tide">§<port>Brest§</port>§</invoke>§</tool_call>'.replace(
            "§", "]<]minimax[>["
        ),
    ),
    ("cohere", f'<|START_ACTION|>[{{"tool_name":"tide","parameters":{ARGS}}}]<|END_ACTION|>'),
    ("command_r", f'Action: ```json\n[\n  {{"tool_name":"tide","parameters":{ARGS}}}\n]\n```'),
    ("gemma4", '<|tool_call>call:tide{port:<|"|>Brest<|"|>}<tool_call|>'),
    ("function_gemma", "<start_function_call>call:tide{port:<escape>Brest<escape>}<end_function_call>"),
    ("sarashina", "<|tool_calls|>[{'name':'tide','arguments':{'port':'Brest'}}]"),
    ("sarashina", "[{'name':'tide','arguments':{'port':'Brest'}}]"),
    (
        "inkling",
        f'<|message_model|>tide<|content_invoke_tool_json|>{{"name":"tide","args":{ARGS}}}<|end_message|>',
    ),
    (
        "seed_oss",
        "<seed:tool_call>\n<function=tide>\n<parameter=port>Brest</parameter>\n</function>\n</seed:tool_call>",
    ),
    ("lfm2", '<|tool_call_start|>[tide(port="Brest")]<|tool_call_end|>'),
    ("olmo3", '<function_calls>tide(port="Brest")</function_calls>'),
    ("apertus", f'<|tools_prefix|>[{{"tide": {ARGS}}}]<|tools_suffix|>'),
    ("apriel", f'<tool_calls>[{{"name": "tide", "arguments": {ARGS}, "id": "a1"}}]</tool_calls>'),
    ("granite", f"<|tool_call|>[{NAMED}]"),
    ("gigachat3", f"<|function_call|>{NAMED}"),
    ("gigachat3", f"<|message_sep|>\n\nfunction call<|role_sep|>\n{NAMED}"),
    ("firefunction", f"functools[{NAMED}]"),
    ("functionary_v31", f"<function=tide>{ARGS}</function>"),
    ("functionary", f">>>tide\n{ARGS}"),
]

THOUGHTS = [
    *(
        (name, "<think>hm</think>Noon.")
        for name in [
            "base",
            "qwen3",
            "glm45",
            "nano_v3",
            "deepseek_v31",
            "deepseek_v4",
            "deepseek_v41",
            "kimi_k25",
            "hy_v4",
        ]
    ),
    *(
        (name, opening + "hm</think>Noon.")
        for name in ("deepseek_r1", "qwen3_thinking", "step3", "minimax", "kimi_thinking")
        for opening in ("", "<think>\n")
    ),
    ("minimax_m3", "<mm:think>hm</mm:think>Noon."),
    ("hy4", "<think:opensource>hm</think:opensource>Noon."),
    ("k2_horizon", "<ifm|think>\nhm</ifm|think>Noon."),
    ("kimi", "◁think▷hm◁/think▷Noon."),
    ("cohere_cmd", "<|START_THINKING|>hm<|END_THINKING|><|START_RESPONSE|>Noon.<|END_RESPONSE|>"),
    ("gemma4", "<|channel>thought\nhm<channel|>Noon."),
    (
        "kimi_k3",
        "<|open|>think<|sep|>hm<|close|>think<|sep|><|open|>response<|sep|>Noon.<|close|>response<|sep|>",
    ),
    ("inkling", "<|content_thinking|>hm<|end_message|><|message_model|><|content_text|>Noon.<|end_message|>"),
    ("seed_oss", "<seed:think>hm</seed:think>\nNoon."),
    ("mistral", "[THINK]hm[/THINK]Noon."),
    ("apertus", "<|inner_prefix|>hm<|inner_suffix|>Noon."),
    ("apriel", "Here are my reasoning steps:\nhm\n[BEGIN FINAL RESPONSE]\nNoon.[END FINAL RESPONSE]"),
    ("granite", "<think>hm</think><response>Noon.</response>"),
]


def tool(name, /, **properties):
    schemas = {key: {"type": kind} if isinstance(kind, str) else kind for key, kind in properties.items()}
    return Tool({"name": name, "parameters": {"type": "object", "properties": schemas}})


TOOLS = [
    tool("tide", port="string", days="integer"),
    tool("edit", old="string"),
    tool("grep", pattern="string"),
    tool("write", path="string", body="string"),
    tool("read", path="string"),
    tool("delete_branch", name="string"),
]


class Checked:
    """Collects parts as `(kind or tool name, text, complete)`, and fails on any illegal event."""

    def __init__(self):
        self.parts = []
        self.start = None
        self.deltas = []

    def open(self, choice, part):
        assert self.start is None
        assert bool(part.name) == bool(part.call_id) == (part.kind is PartKind.TOOL_CALL)
        self.start, self.deltas = part, []

    def delta(self, choice, text):
        assert self.start is not None
        assert text
        self.deltas.append(text)

    def close(self, choice, complete=True):
        text = "".join(self.deltas)
        text.encode()
        if self.start.kind is not PartKind.TOOL_CALL:
            assert text
        elif complete:
            assert isinstance(json.loads(text), dict)
        self.parts.append((self.start.name or self.start.kind.value, text, complete))
        self.start = None


def grammar(tools="passthrough", reasoning="passthrough", hidden=()):
    return MarkedGrammar(tool_format(tools), thought_format(reasoning), hidden)


def start(grammar, tools=TOOLS, choice=None, thinking=False):
    events = Checked()
    toolbox = Toolbox(tools, choice or ToolChoice(), lambda name: f"call_{name}")
    return Parser(grammar, toolbox, events, thinking=thinking), events


def stream(grammar, pieces, cut_off=False, **options):
    parser, events = start(grammar, **options)
    for piece in pieces:
        parser.feed(piece)
    parser.finish(cut_off)
    assert events.start is None
    return events.parts


def parse(grammar, text, **options):
    """The parts of `text`, which must be the same whole, by character and cut in two anywhere."""
    whole = stream(grammar, [text], **options)
    assert stream(grammar, text, **options) == whole
    for at in range(1, len(text)):
        assert stream(grammar, [text[:at], text[at:]], **options) == whole
    return whole


def arguments(grammar, text, **options):
    [(_, written, complete)] = parse(grammar, text, **options)
    assert complete
    return json.loads(written)
