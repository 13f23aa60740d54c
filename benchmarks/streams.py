"""Many streams at once."""

import random
from collections.abc import Sequence
from itertools import accumulate

from benchmarks.case import Figure, Invalid, Options
from benchmarks.client import Chat, Reply, faults, send
from benchmarks.inputs import prose, smollm_tokenizer
from benchmarks.processes import engine_flags, gateway, workers
from herder.sim.engine import EngineModel

STREAMS = 2000
WORKERS = 4
PROMPT_TOKENS = 1000
OUTPUT_TOKENS = 40
SLOW = EngineModel(step=0.4)
"""Slow enough that the first stream outlasts the start of the last, on two cores."""
RAMP_SECONDS = 4
LIMIT_SECONDS = 120
MAX_MEGABYTES = 300


async def _many_streams(options: Options, protocol: str) -> list[Figure]:
    wrong = Figure("Wrong or failed replies, in all rounds", "", max_value=0)
    at_once = Figure("Streams at once", "")
    memory = Figure("Peak memory", "MB", max_value=MAX_MEGABYTES)
    tokenizer, chance = smollm_tokenizer(), random.Random(0)
    chats = [
        Chat.of(prose(PROMPT_TOKENS, tokenizer, chance), OUTPUT_TOKENS, tokenizer) for _ in range(STREAMS)
    ]
    flags = ["--workers", str(WORKERS), "--protocol", protocol, "--tokenizer-path", str(tokenizer.folder)]
    found: dict[str, list[str]] = {name: [] for name in options.gateways}
    for _, name in options.turns():
        async with workers(*flags, *engine_flags(SLOW)) as fleet, gateway(name, fleet.urls) as target:
            replies = await send(target.url, chats, STREAMS, ramp=RAMP_SECONDS, limit=LIMIT_SECONDS)
            memory.add(name, target.process.peak_bytes() / 1e6)
        found[name] += faults(replies)
        at_once.add(name, most_at_once(replies))
    for name, each in found.items():
        wrong.add(name, len(each))
        if each:
            print(f"{name}'s first wrong reply: {each[0]}")
    if not found.get("herder") and (fewest := min(at_once.samples.get("herder", [STREAMS]))) < STREAMS:
        raise Invalid(f"only {fewest:g} of {STREAMS} streams ran at once; is the machine busy?")
    return [wrong, at_once, memory]


def most_at_once(replies: Sequence[Reply]) -> int:
    spans = [(reply.first_byte, reply.ended) for reply in replies if reply.status == 200 and reply.ended]
    changes = sorted(change for start, end in spans for change in ((start, 1), (end, -1)))
    return max(accumulate(step for _, step in changes), default=0)


async def http_streams(options: Options) -> list[Figure]:
    """2,000 streams at once from HTTP workers: every reply right, and the peak memory."""
    return await _many_streams(options, "http")


async def grpc_streams(options: Options) -> list[Figure]:
    """The same from gRPC workers."""
    return await _many_streams(options, "grpc")


CASES = {"streams-http": http_streams, "streams-grpc": grpc_streams}
