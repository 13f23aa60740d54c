"""The usual size beside ten times that, and requests past the stated limits."""

import json
import random
import resource
import tempfile
import time
from collections.abc import Callable
from typing import Any

import aiohttp
import psutil

from benchmarks.case import Figure, Invalid, Options
from benchmarks.client import Chat
from benchmarks.cpu import chats_of, spend
from benchmarks.inputs import prose, smollm_tokenizer
from benchmarks.processes import MODEL, Gateway, engine_flags, gateway, workers
from herder.sim.engine import EngineModel

USUAL = "a tenth"
MOST_GROWTH = 12.5
"""Ten times, and the quarter by which rounds differ."""
SPARE_FILES = 200
MEMORY_CAP = 2**30
TOOLS_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if tools %}<tool_call></tool_call>{% endif %}<|im_start|>assistant\n"
)
Body = dict[str, Any]


def _text(tokens: int, chance: random.Random) -> str:
    return prose(tokens, smollm_tokenizer(), chance)


def _prompt(size: int, chance: random.Random) -> Body:
    return {"messages": [{"role": "user", "content": _text(size, chance)}]}


def _messages(size: int, chance: random.Random) -> Body:
    roles = ("assistant", "user")
    return {"messages": [{"role": roles[n % 2], "content": _text(50, chance)} for n in range(1, size + 2)]}


def _tools(size: int, chance: random.Random) -> Body:
    schema = {"type": "object", "properties": {name: {"type": "string"} for name in ("path", "text")}}
    functions = (
        {"name": f"tool_{n}", "description": _text(50, chance), "parameters": schema} for n in range(size)
    )
    return _prompt(20, chance) | {"tools": [{"type": "function", "function": each} for each in functions]}


SHAPES: dict[str, tuple[Callable[[int, random.Random], Body], int, int]] = {
    "1M-token prompt": (_prompt, 1_000_000, 2),
    "1,000 messages": (_messages, 1000, 20),
    "500 tools": (_tools, 500, 20),
}
"""How to make a body, its large size, and how many are sent."""


def _rows(name: str, unit: str) -> tuple[Figure, Figure]:
    return (
        Figure(f"{name}: CPU", unit, max_ratio=MOST_GROWTH, baseline=USUAL),
        Figure(f"{name}: peak memory", "MB", max_ratio=MOST_GROWTH, baseline=USUAL),
    )


async def _post(session: aiohttp.ClientSession, target: Gateway, path: str, body: bytes) -> tuple[int, str]:
    async with session.post(
        target.url + path, data=body, headers={"content-type": "application/json"}
    ) as reply:
        return reply.status, await reply.text()


async def requests(options: Options) -> list[Figure]:
    """CPU and memory for a huge prompt, many messages and many tools, over gRPC."""
    rows: list[Figure] = []
    flags = (
        "--tokenizer-path",
        str(smollm_tokenizer().folder),
        "--context-length",
        "2000000",
        "--no-kv-events",
    )
    with tempfile.NamedTemporaryFile("w", suffix=".jinja") as template:
        print(TOOLS_TEMPLATE, file=template, flush=True)
        own = "--chat-template", template.name, "--tool-call-parser", "qwen"
        async with workers(*flags, *engine_flags(EngineModel())) as fleet, aiohttp.ClientSession() as session:
            for name, (make, large, count) in SHAPES.items():
                cpu, memory = _rows(name, "ms")
                rows += cpu, memory
                for column, size, times in ((USUAL, large // 10, count * 10), ("herder", large, count)):
                    async with gateway("herder", fleet.urls, *own) as target:
                        for number in range(options.rounds):
                            chance, before = random.Random(f"{column} {number}"), target.process.cpu_seconds()
                            for _ in range(times):
                                body = json.dumps(
                                    make(size, chance) | {"model": MODEL, "max_tokens": 1}
                                ).encode()
                                status, text = await _post(session, target, "/v1/chat/completions", body)
                                if status != 200:
                                    raise Invalid(f"{name}: status {status}: {text[:200]}")
                            cpu.add(column, (target.process.cpu_seconds() - before) / times * 1000)
                        memory.add(column, target.process.peak_bytes() / 1e6)
    return rows


async def streams(options: Options) -> list[Figure]:
    """CPU and memory for 10,000 open streams, from HTTP and from gRPC workers."""
    rows: list[Figure] = []
    slow = EngineModel(step=2, max_running=10_000)
    for protocol in ("http", "grpc"):
        # From an HTTP worker, a stream takes two of the gateway's descriptors.
        fitting = (resource.getrlimit(resource.RLIMIT_NOFILE)[0] - SPARE_FILES) // 2
        most = min(10_000, fitting) if protocol == "http" else 10_000
        cpu, memory = _rows(f"{most:,} streams, {protocol}", "s")
        flags = "--protocol", protocol, "--workers", "4", "--tokenizer-path", str(smollm_tokenizer().folder)
        for column, count in ((USUAL, most // 10), ("herder", most)):
            chats = chats_of(count, 12, column, prompt_tokens=20)
            async with (
                workers(*flags, "--no-kv-events", *engine_flags(slow)) as fleet,
                gateway(
                    "herder", fleet.urls, "--max-concurrent-requests", "0", "--worker-stall-secs", "10"
                ) as target,
            ):
                spent, replies = await spend(target, chats, count, ramp=count / 1500)
                if max(each.first_byte for each in replies) > min(each.ended or 0 for each in replies):
                    raise Invalid("the streams were never all open at once")
                cpu.add(column, spent)
                memory.add(column, target.process.peak_bytes() / 1e6)
        rows += cpu, memory
    return rows


async def fleets(options: Options) -> list[Figure]:
    """CPU for a request, and memory, in front of 1,000 gRPC workers."""
    cpu, memory = _rows("1,000 workers", "µs")
    ready = Figure("1,000 workers: time until ready", "s", max_ratio=MOST_GROWTH, baseline=USUAL)
    for column, count in ((USUAL, 100), ("herder", 1000)):
        flags = "--workers", str(count), "--tokenizer-path", str(smollm_tokenizer().folder)
        async with (
            workers(*flags, *engine_flags(EngineModel())) as fleet,
            gateway("herder", fleet.urls) as target,
        ):
            for number in range(options.rounds):
                chats: list[Chat] = chats_of(1000, 4, number, stream=False)
                cpu.add(column, (await spend(target, chats, 8))[0] / len(chats) * 1e6)
            ready.add(column, target.ready_seconds)
            memory.add(column, target.process.peak_bytes() / 1e6)
    return [cpu, ready, memory]


def _past_limits() -> dict[str, tuple[str, bytes]]:
    hello, chat = [{"role": "user", "content": "Hello"}], "/v1/chat/completions"
    tool = {"type": "function", "function": {"name": "f", "parameters": "DEEP"}}
    image = {
        "type": "image_url",
        "image_url": {"url": "data:image/gif;base64,R0lGODlh/////4AAAAAAAP///ywAAAAA/////wACAkQBADs="},
    }
    bodies: dict[str, tuple[str, Body]] = {
        "n": (chat, {"messages": hello, "n": 10**9}),
        "Prompts times n": ("/v1/completions", {"prompt": ["a"] * 1_000_000, "n": 1000}),
        "Inputs to tokenize": ("/v1/tokenize", {"prompt": ["a"] * 1_000_000}),
        "Stop strings": (chat, {"messages": hello, "stop": ["a"] * 1_000_000}),
        "A stop string's length": (chat, {"messages": hello, "stop": ["a" * 20_000_000]}),
        "Logprob alternatives": (chat, {"messages": hello, "logprobs": True, "top_logprobs": 10**9}),
        "Nesting": (chat, {"messages": hello, "tools": [tool]}),
        "Context length": (chat, {"messages": [{"role": "user", "content": "word " * 10_000_000}]}),
        "Media items": (chat, {"messages": [{"role": "user", "content": [image] * 100_000}]}),
        "Body size": (chat, {"messages": hello, "user": "a" * 70_000_000}),
    }
    deep = '{"a":' * 100_000 + "1" + "}" * 100_000
    return {
        name: (path, json.dumps(body | {"model": MODEL}).replace('"DEEP"', deep).encode())
        for name, (path, body) in bodies.items()
    }


async def limits(options: Options) -> list[Figure]:
    """The time to refuse a request far past each limit, in a gateway whose memory may grow by 1 GiB."""
    rows = []
    flags = "--tokenizer-path", str(smollm_tokenizer().folder), *engine_flags(EngineModel())
    async with (
        workers(*flags) as fleet,
        gateway("herder", fleet.urls, "--max-payload-size", str(64 * 2**20)) as target,
        aiohttp.ClientSession() as session,
    ):
        process = psutil.Process(target.process.pid)
        process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + MEMORY_CAP,) * 2)
        for name, (path, body) in _past_limits().items():
            rows.append(row := Figure(name, "ms", max_value=1000))
            for _ in range(options.rounds):
                sent = time.monotonic()
                status, text = await _post(session, target, path, body)
                row.add("herder", (time.monotonic() - sent) * 1000)
                if status not in (400, 413):
                    raise Invalid(f"{name}: status {status}: {text[:200]}")
        await spend(target, chats_of(8, 4, "afterwards"), 8)
        return [*rows, Figure("Peak memory", "MB", {"herder": [target.process.peak_bytes() / 1e6]})]


CASES = {
    "sizes-requests": requests,
    "sizes-streams": streams,
    "sizes-workers": fleets,
    "sizes-limits": limits,
}
