"""Every tool-call and reasoning format, by the names that the flags take."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

from herder.formats.parsing.json_bodies import Arguments, Envelope, Keyed, Keywords
from herder.formats.parsing.literals import FUNCTION_GEMMA, GEMMA, PYTHON
from herder.formats.parsing.syntax import Body, CallSyntax, IdShape, ThoughtFormat, ToolFormat
from herder.formats.parsing.tagged_bodies import Elements, Tagged


def _format(
    *syntaxes: CallSyntax, noise: tuple[str, ...] = (), lead: str = "", ids: IdShape = "any"
) -> ToolFormat:
    # Models sometimes leave out the marker that opens a list of calls.
    unopened = (
        replace(each, open="", certain=False) for each in syntaxes if each.open and each.head[0] == "<"
    )
    return ToolFormat((*syntaxes, *unopened), noise, lead, ids)


def _list(before: str, after: str = "", body: Body | None = None, certain: bool = True) -> CallSyntax:
    return CallSyntax(
        open=before + "[", body=body or Envelope(), separator=", ", close="]" + after, certain=certain
    )


def _pythonic(before: str = "", after: str = "") -> CallSyntax:
    return replace(_list(before, after, Keywords(), certain=bool(before)), head="{name}(")


def _functions(tag: str, padded: bool) -> CallSyntax:
    return CallSyntax(
        open=f"<{tag}>\n",
        head="<function={name}>\n",
        body=Tagged("<parameter={key}>", "</parameter>\n", padded),
        tail="</function>\n",
        close=f"</{tag}>",
    )


def _invokes(section: str, prefix: str = "", typed: bool = False, padded: bool = False) -> CallSyntax:
    attributes = 'name="{key}" string="{type}"' if typed else 'name="{key}"'
    return CallSyntax(
        open=f"<{prefix}{section}>\n",
        head=f'<{prefix}invoke name="{{name}}">\n',
        body=Tagged(
            f"<{prefix}parameter {attributes}>", f"</{prefix}parameter>\n", padded, string_type="true"
        ),
        tail=f"</{prefix}invoke>\n",
        close=f"</{prefix}{section}>",
    )


def _pairs(call: str, section: str = "", spelling: str = "{}") -> ToolFormat:
    """GLM's keys and values, in tags that each family spells in its own way."""
    call, key, value = (spelling.format(tag) for tag in (call, "arg_key", "arg_value"))
    syntax = CallSyntax(
        open=section and f"<{spelling.format(section)}>",
        head=f"<{call}>{{name}}{{here}} <",
        body=Tagged(f"<{key}>{{key}}</{key}><{value}>", f"</{value}>"),
        tail=f"</{call}>",
        close=section and f"</{spelling.format(section)}>",
    )
    return _format(syntax, replace(syntax, head=f"<{call}>{{name}}{{here}} {{"))


def _deepseek(head: str, tail: str = "") -> CallSyntax:
    return CallSyntax(
        open="<｜tool▁calls▁begin｜>",
        head="<｜tool▁call▁begin｜>" + head,
        body=Arguments(),
        tail=tail + "<｜tool▁call▁end｜>",
        close="<｜tool▁calls▁end｜>",
    )


def _kimi(prefix: str) -> CallSyntax:
    return CallSyntax(
        open="<|tool_calls_section_begin|>",
        head=f"<|tool_call_begin|>{prefix}{{name}}:{{_}}<|tool_call_argument_begin|>",
        body=Arguments(),
        tail="<|tool_call_end|>",
        close="<|tool_calls_section_end|>",
    )


BARE_ARGUMENTS = CallSyntax(body=Arguments(), certain=False)
BARE_OBJECT = CallSyntax(body=Envelope(), separator="; ", certain=False)
BARE_LIST = _list("", certain=False)

_M3 = "]<]minimax[>["
_LLAMA = Envelope(arguments_key="parameters")
_COHERE = Envelope("tool_name", "parameters")
_COHERE_TEXT = ("<|START_RESPONSE|>", "<|END_RESPONSE|>", "<|START_TEXT|>", "<|END_TEXT|>")
_K3_TEXT = ("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>")
_INKLING_TEXT = ("<|message_model|>", "<|content_text|>", "<|end_message|>", "<|content_model_end_sampling|>")
_FUNCTION_TAG = CallSyntax(head="<function={name}>", body=Arguments(), tail="</function>")
_INKLING = CallSyntax(
    head="<|content_invoke_tool_json|>{here} {", body=Envelope(arguments_key="args"), tail="<|end_message|>"
)

# Of the formats that read a template's call equally well, detection takes the first.
TOOL_FORMATS: dict[str, ToolFormat] = {
    "qwen": _format(CallSyntax(open="<tool_call>\n", body=Envelope(), close="\n</tool_call>")),
    "functionary_v31": _format(_FUNCTION_TAG),
    "qwen_xml": _format(_functions("tool_call", padded=True)),
    "qwen3_tagged_direct": _format(_functions("tool_call", padded=False)),
    "seed_oss": _format(_functions("seed:tool_call", padded=False)),
    "glm47_moe": _pairs("tool_call"),
    "hy_v4": _pairs("tool_call", "tool_calls"),
    "hy4": _pairs("tool_call", "tool_calls", "{}:opensource"),
    "iquest": _pairs("iquest_tool_call"),
    "k2_horizon": _pairs("tool_call", "tool_calls", "ifm|{}"),
    "mistral": _format(
        CallSyntax(head="[TOOL_CALLS]{name}[ARGS]", body=Arguments()),
        CallSyntax(head="[TOOL_CALLS]{name}[CALL_ID]{_}[ARGS]", body=Arguments()),
        CallSyntax(head="[TOOL_CALLS]{name}{here}{", body=Arguments()),
        _list("[TOOL_CALLS] "),
        ids="short",
    ),
    "deepseek": _format(_deepseek("function<｜tool▁sep｜>{name}\n```json\n", "\n```")),
    "deepseek31": _format(_deepseek("{name}<｜tool▁sep｜>")),
    "deepseek32": _format(_invokes("function_calls", "｜DSML｜", typed=True)),
    "deepseek_v4": _format(_invokes("tool_calls", "｜DSML｜", typed=True)),
    "deepseek_v41": _format(_invokes("calls", "｜DSML｜ ", typed=True)),
    "step3": _format(
        CallSyntax(
            open="<｜tool_calls_begin｜>",
            head='<｜tool_call_begin｜>function<｜tool_sep｜><steptml:invoke name="{name}">',
            body=Tagged('<steptml:parameter name="{key}">', "</steptml:parameter>"),
            tail="</steptml:invoke><｜tool_call_end｜>",
            close="<｜tool_calls_end｜>",
        )
    ),
    "kimik2": _format(_kimi("functions."), _kimi(""), ids="indexed"),
    "kimi_k3": _format(
        CallSyntax(
            open="<|open|>tools<|sep|>",
            head='<|open|>call tool="{name}" index="{_}"<|sep|>',
            body=Tagged('<|open|>argument key="{key}" type="{type}"<|sep|>', "<|close|>argument<|sep|>"),
            tail="<|close|>call<|sep|>",
            close="<|close|>tools<|sep|>",
        ),
        noise=_K3_TEXT,
    ),
    "minimax_m2": _format(replace(_invokes(""), open="<minimax:tool_call>\n", close="</minimax:tool_call>")),
    "dots3": _format(_invokes("dots_function_call", padded=True)),
    "minicpm5": _format(
        CallSyntax(
            head='<function name="{name}">',
            body=Tagged('<param name="{key}">', "</param>", cdata=True),
            tail="</function>",
        )
    ),
    "minimax_m3": _format(
        CallSyntax(
            open=f"{_M3}<tool_call>",
            head=f'{_M3}<invoke name="{{name}}">',
            body=Elements(_M3),
            tail=f"{_M3}</invoke>",
            close=f"{_M3}</tool_call>",
        )
    ),
    "cohere": _format(_list("<|START_ACTION|> ", " <|END_ACTION|>", _COHERE), noise=_COHERE_TEXT),
    "command_r": _format(_list("Action:\n```json\n", "\n```", _COHERE, certain=False)),
    "gemma4": _format(
        CallSyntax(head="<|tool_call>call:{name}{here}{", body=Arguments(GEMMA), tail="<tool_call|>"),
        noise=('<|"|>',),
    ),
    "function_gemma": _format(
        CallSyntax(
            head="<start_function_call>call:{name}{here}{",
            body=Arguments(FUNCTION_GEMMA),
            tail="<end_function_call>",
        ),
        noise=("<escape>",),
    ),
    "inkling": _format(
        _INKLING,
        replace(_INKLING, head="<|message_model|>{_}" + _INKLING.head),
        noise=_INKLING_TEXT,
        lead="<|message_model|>",
    ),
    "apertus": _format(_list("<|tools_prefix|>", "<|tools_suffix|>", Keyed())),
    "apriel": _format(_list("<tool_calls> ", " </tool_calls>")),
    "llama_nemotron": _format(_list("<TOOLCALL> ", " </TOOLCALL>")),
    "granite": _format(_list("<|tool_call|> "), _list("<tool_call> ")),
    "gigachat3": _format(
        CallSyntax(head="<|function_call|>{here} {", body=Envelope()),
        CallSyntax(head="<|message_sep|>\n\nfunction call<|role_sep|>\n{here}{", body=Envelope()),
    ),
    "firefunction": _format(_list("functools", certain=False)),
    "functionary": _format(
        CallSyntax(head=">>>{name}{eol}", body=Arguments(), certain=False),
        noise=(">>>all{eol}",),
        lead=">>>",
    ),
    "lfm2": _format(_pythonic("<|tool_call_start|>", "<|tool_call_end|>")),
    "olmo3": _format(
        CallSyntax(
            open="<function_calls>",
            head="{name}(",
            body=Keywords(),
            separator="\n",
            close="</function_calls>",
        )
    ),
    "pythonic": _format(_pythonic(), _pythonic("<|python_start|>", "<|python_end|>")),
    "llama": _format(
        replace(BARE_OBJECT, body=_LLAMA),
        CallSyntax(open="<|python_tag|>", body=_LLAMA, separator="; "),
        replace(_FUNCTION_TAG, certain=False),
    ),
    "json": _format(BARE_OBJECT, BARE_LIST),
    "sarashina": _format(
        _list("<|tool_calls|>", body=Envelope(notation=PYTHON)),
        _list("", body=Envelope(notation=PYTHON), certain=False),
    ),
}

TOOL_ALIASES: Mapping[str, str] = MappingProxyType(
    {
        "hermes": "qwen",
        "qwen2.5": "qwen",
        "qwen3": "qwen",
        "qwen_coder": "qwen_xml",
        "nemotron": "qwen_xml",
        "qwen3_tagged": "qwen_xml",
        "glm": "glm47_moe",
        "glm4": "glm47_moe",
        "glm45_moe": "glm47_moe",
        "ling": "glm47_moe",
        "mistral_v13": "mistral",
        "deepseek_v4.1": "deepseek_v41",
        "lfm2.5": "lfm2",
        "xlam": "json",
    }
)

_THINK = ThoughtFormat("<think>", "</think>")

THOUGHT_FORMATS: dict[str, ThoughtFormat] = {
    "granite": replace(_THINK, answer="<response>", noise=("</response>{here} {end}",)),
    "base": _THINK,
    "deepseek_r1": replace(_THINK, starts_inside=True),
    "seed_oss": ThoughtFormat("<seed:think>", "</seed:think>"),
    "minimax_m3": ThoughtFormat("<mm:think>", "</mm:think>"),
    "hy4": ThoughtFormat("<think:opensource>", "</think:opensource>"),
    "k2_horizon": ThoughtFormat("<ifm|think>", "</ifm|think>"),
    "kimi": ThoughtFormat("◁think▷", "◁/think▷"),
    "mistral": ThoughtFormat("[THINK]", "[/THINK]"),
    "apertus": ThoughtFormat("<|inner_prefix|>", "<|inner_suffix|>", repeats=True),
    "apriel": ThoughtFormat(
        "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]", noise=("[END FINAL RESPONSE]",)
    ),
    "cohere_cmd": ThoughtFormat("<|START_THINKING|>", "<|END_THINKING|>", noise=_COHERE_TEXT),
    "gemma4": ThoughtFormat("<|channel>thought", "<channel|>", repeats=True),
    "kimi_k3": ThoughtFormat("<|open|>think<|sep|>", "<|close|>think<|sep|>", noise=_K3_TEXT),
    "inkling": ThoughtFormat("<|content_thinking|>", "<|end_message|>", repeats=True, noise=_INKLING_TEXT),
}

THOUGHT_ALIASES: Mapping[str, str] = MappingProxyType(
    {
        **dict.fromkeys(("qwen3", "glm45", "glm", "nano_v3", "kimi_k25", "hy_v4", "olmo3"), "base"),
        **dict.fromkeys(("qwen3_tagged", "qwen3_tagged_direct", "glm4", "ling", "iquest"), "base"),
        **dict.fromkeys(("dots3", "minicpm5", "llama_nemotron"), "base"),
        **dict.fromkeys(("deepseek_v31", "deepseek_v4", "deepseek_v41", "deepseek_v4.1", "lfm2.5"), "base"),
        **dict.fromkeys(("qwen3_thinking", "step3", "minimax", "minimax_m2", "kimi_thinking"), "deepseek_r1"),
        **dict.fromkeys(("json", "xlam", "qwen2.5", "function_gemma"), "passthrough"),
        "mistral_v13": "mistral",
    }
)

PASSTHROUGH = ("passthrough", "plain")

SYMPHONY_NAMES = frozenset(
    """deepseek_v4 deepseek_v4.1 dots3 function_gemma gemma4 glm glm4 hy4 inkling iquest json k2_horizon
    kimi_k3 lfm2.5 ling llama_nemotron minicpm5 minimax_m2 minimax_m3 mistral_v13 olmo3 plain qwen2.5 qwen3
    qwen3_tagged qwen3_tagged_direct seed_oss xlam""".split()  # noqa: SIM905
)
"""Under `--parser symphony`, each of these names a family's calls and its thoughts at once."""


def tool_format(name: str) -> ToolFormat | None:
    """None for the names that turn parsing off. Raises `LookupError`, naming the choices."""
    name = _resolve(name, TOOL_FORMATS, TOOL_ALIASES, "tool-call")
    return TOOL_FORMATS.get(name)


def thought_format(name: str) -> ThoughtFormat | None:
    name = _resolve(name, THOUGHT_FORMATS, THOUGHT_ALIASES, "reasoning")
    return THOUGHT_FORMATS.get(name)


def add_format(name: str, format: ToolFormat | ThoughtFormat) -> None:
    """For plugins, before any model is loaded."""
    if isinstance(format, ToolFormat):
        TOOL_FORMATS[name.strip().lower()] = format
    else:
        THOUGHT_FORMATS[name.strip().lower()] = format


def _resolve(name: str, formats: Mapping[str, object], aliases: Mapping[str, str], kind: str) -> str:
    known = sorted([*formats, *aliases, *PASSTHROUGH])
    cleaned = name.strip().lower()
    if cleaned not in known:
        raise LookupError(f"There is no {kind} parser named {name!r}. Choose from: {', '.join(known)}.")
    return aliases.get(cleaned, cleaned)
