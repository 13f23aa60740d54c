"""Many streams at once."""

import asyncio
import random
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

from benchmarks.case import Figure, Options
from benchmarks.client import Chat, Reply, faults, send
from benchmarks.inputs import prose, smollm_tokenizer
from benchmarks.processes import Gateway, Workers, engine_flags, gateway, workers
from herder.sim.engine import EngineModel

STREAMS = 2000
WORKERS = 4
PROMPT_TOKENS = 1000
OUTPUT_TOKENS = 40
SLOW = EngineModel(step=0.25)
RAMP_SECONDS = 4
GATHER_SECONDS = 60
LIMIT_SECONDS = 150
MAX_MEGABYTES = 300


async def _many_streams(options: Options, protocol: str) -> list[Figure]:
    wrong = Figure("Wrong or failed replies, in all rounds", "", max_value=0)
    at_once = Figure("Streams at once", "", min_value=STREAMS)
    memory = Figure("Peak memory", "MB", max_value=MAX_MEGABYTES)
    tokenizer, chance = smollm_tokenizer(), random.Random(0)
    chats = [
        Chat.of(prose(PROMPT_TOKENS, tokenizer, chance), OUTPUT_TOKENS, tokenizer) for _ in range(STREAMS)
    ]
    flags = ["--workers", str(WORKERS), "--protocol", protocol, "--tokenizer-path", str(tokenizer.folder)]
    found: dict[str, list[str]] = {name: [] for name in options.gateways}
    for _, name in options.turns():
        async with workers(*flags, *engine_flags(SLOW)) as fleet, gateway(name, fleet.urls) as target:
            replies = await _send_together(target, fleet, chats)
            memory.add(name, target.process.peak_bytes() / 1e6)
        found[name] += faults(replies)
        at_once.add(name, most_at_once(replies))
    for name, each in found.items():
        wrong.add(name, len(each))
        if each:
            print(f"{name}'s first wrong reply: {each[0]}")
    return [wrong, at_once, memory]


async def _send_together(target: Gateway, fleet: Workers, chats: Sequence[Chat]) -> list[Reply]:
    """Each stream waits after its first token for the others, so all are open at once on any machine."""
    await fleet.control("hold")
    async with asyncio.TaskGroup() as tasks:
        sending = tasks.create_task(send(target.url, chats, STREAMS, ramp=RAMP_SECONDS, limit=LIMIT_SECONDS))
        with suppress(TimeoutError):
            async with asyncio.timeout(GATHER_SECONDS):
                while not sending.done() and sum(each["running"] for each in await fleet.stats()) < STREAMS:
                    await asyncio.wait([sending], timeout=0.25)
        await fleet.control("release")
    return sending.result()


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
