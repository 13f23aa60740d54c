"""What the agents' APIs and the parsers add to the CPU time of a streamed token."""

import json
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.case import Figure, Invalid, Options
from benchmarks.client import Chat, Reply, http_request, send
from benchmarks.cpu import LIMIT_SECONDS, PACED, PROMPT_TOKENS, STREAMS
from benchmarks.inputs import prose, smollm_tokenizer
from benchmarks.processes import MODEL, Gateway, engine_flags, gateway, workers

TEMPLATE = """\
{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or '' }}{% for call in message.tool_calls or [] %}<tool_call>
{{ call.function | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
"""
PARSERS_ON = ("--tool-call-parser", "qwen", "--reasoning-parser", "qwen3")
PARSERS_OFF = ("--tool-call-parser", "passthrough", "--reasoning-parser", "passthrough")
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
APIS: dict[str, tuple[str, Callable[[str], dict[str, Any]], str]] = {
    "chat": (
        "/v1/chat/completions",
        lambda text: {"messages": [{"role": "user", "content": text}]},
        '"stop"',
    ),
    "responses": (
        "/v1/responses",
        lambda text: {
            "input": text,
            "tools": [{"type": "function", "name": "note", "parameters": SCHEMA, "strict": False}],
        },
        "response.completed",
    ),
    "messages": (
        "/v1/messages",
        lambda text: {
            "messages": [{"role": "user", "content": text}],
            "max_tokens": 2048,
            "thinking": {"type": "enabled", "budget_tokens": 1024},
            "tools": [{"name": "note", "input_schema": SCHEMA}],
        },
        '"stop_reason":"tool_use"',
    ),
}


def _deltas(reply: Reply) -> str:
    """The text, thoughts and arguments of a stream of any of the three APIs, joined."""
    lines = b"".join(reply.chunks).splitlines()
    pieces = []
    for event in (json.loads(line[5:]) for line in lines if line.startswith(b"data: {")):
        delta = event["choices"][0]["delta"] if event.get("choices") else event.get("delta", "")
        keys = ("content", "text", "thinking", "partial_json")
        pieces += [delta] if isinstance(delta, str) else [delta.get(key) or "" for key in keys]
    return "".join(pieces)


async def _spend(target: Gateway, api: str, expected: str, seed: object) -> float:
    path, fields, ending = APIS[api]
    tokenizer, chance = smollm_tokenizer(), random.Random(str(seed))
    bodies = [
        {"model": MODEL, "stream": True, **fields(prose(PROMPT_TOKENS, tokenizer, chance))}
        for _ in range(STREAMS)
    ]
    chats = [Chat(http_request(path, body), True, expected, 0, 0) for body in bodies]
    before = target.process.cpu_seconds()
    replies = await send(target.url, chats, STREAMS, limit=LIMIT_SECONDS)
    spent = target.process.cpu_seconds() - before
    for reply in replies:
        if not reply.ended or ending.encode() not in b"".join(reply.chunks) or _deltas(reply) != expected:
            raise Invalid(f"a reply of {path} was wrong; it ends in {b''.join(reply.chunks)[-300:]!r}")
    return spent


async def agent_apis(options: Options) -> list[Figure]:
    """Responses (stored) and Messages with both parsers on, beside plain chat, for the same tokens."""
    tokenizer, chance = smollm_tokenizer(), random.Random(0)
    thought, answer, note = (prose(tokens, tokenizer, chance) for tokens in (90, 90, 40))
    arguments = json.dumps({"text": note})
    call = f'<tool_call>\n{{"name": "note", "arguments": {arguments}}}\n</tool_call>'
    said = f"<think>\n{thought}\n</think>\n\n{answer}\n{call}"
    tokens = STREAMS * (len(tokenizer.encode(said)) + 1)
    figures = {
        api: Figure(f"CPU per token, {api}", "µs", max_ratio=1.3, baseline="plain chat")
        for api in APIS
        if api != "chat"
    }
    with tempfile.TemporaryDirectory() as folder:
        (template := Path(folder, "template.jinja")).write_text(TEMPLATE)
        flags = [
            "--tokenizer-path",
            str(tokenizer.folder),
            "--no-kv-events",
            "--say",
            said,
            *engine_flags(PACED),
        ]
        async with (
            workers(*flags) as fleet,
            gateway("herder", fleet.urls, "--chat-template", str(template), *PARSERS_OFF) as plain,
            gateway("herder", fleet.urls, "--chat-template", str(template), *PARSERS_ON) as parsing,
        ):
            for number in range(-1, options.rounds):
                baseline = await _spend(plain, "chat", said, number)
                for api, figure in figures.items():
                    spent = await _spend(parsing, api, thought + answer + arguments, (api, number))
                    if number >= 0:  # The first round warms up.
                        figure.add("herder", spent / tokens * 1e6)
                        figure.add("plain chat", baseline / tokens * 1e6)
    return list(figures.values())


CASES = {"cpu-agent-apis": agent_apis}
