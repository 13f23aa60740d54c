"""What streams notice of a worker's death, and of long prompts beside them."""

import asyncio
import random
import time
from itertools import pairwise

import aiohttp

from benchmarks.case import Figure, Invalid, Options
from benchmarks.client import Chat, faults, send
from benchmarks.inputs import prose, smollm_tokenizer
from benchmarks.processes import MODEL, engine_flags, gateway, workers
from herder.sim.engine import EngineModel
from herder.sim.tokenizer import load_tokenizer
from herder.sim.vocabulary import random_text

PACED = EngineModel(step=0.015)
USERS = 48
REQUESTS = 960
LONG_PROMPTS = 8
LONG_TOKENS = 200_000
LIMIT_SECONDS = 120


async def worker_death(options: Options) -> list[Figure]:
    """48 users stream from 3 gRPC workers, one of which dies after 2 s and is back 2 s later."""
    lost = Figure("Failed or wrong replies", "%", max_value=0)
    unused = Figure("From its return to its next request", "s", max_value=5)
    chats = [Chat.of(random_text(200, number), 32, load_tokenizer()) for number in range(REQUESTS)]
    for _, name in options.turns():
        async with (
            workers("--workers", "3", *engine_flags(PACED)) as fleet,
            gateway(name, fleet.urls) as target,
        ):
            sending = asyncio.create_task(send(target.url, chats, USERS, ramp=0.5, limit=LIMIT_SECONDS))
            await asyncio.sleep(2)
            await fleet.control("stop", 0)
            await asyncio.sleep(2)
            await fleet.control("start", 0)
            returned = time.monotonic()
            while not sending.done() and not (await fleet.stats())[0]["running"]:
                await asyncio.wait([sending], timeout=0.05)
            # A gateway that never used it again shows the time until the run ended.
            unused.add(name, time.monotonic() - returned)
            lost.add(name, 100 * len(faults(await sending)) / REQUESTS)
    return [lost, unused]


async def long_prompts(options: Options) -> list[Figure]:
    """The longest gap in a steady stream, and the slowest /health, while eight 200k-token prompts arrive."""
    gap, health = Figure("Longest gap between tokens, 15 ms apart", "ms"), Figure("Slowest /health", "ms")
    tokenizer = smollm_tokenizer()
    # The long prompts are over the context length, so that the worker's own work on them disturbs nothing.
    flags = ["--tokenizer-path", str(tokenizer.folder), "--context-length", "32768", *engine_flags(PACED)]
    for number, name in options.turns():
        chance = random.Random(number)
        long = [
            Chat.of(prose(LONG_TOKENS, tokenizer, chance), 1, tokenizer, stream=False)
            for _ in range(LONG_PROMPTS)
        ]
        async with (
            workers(*flags) as fleet,
            gateway(name, fleet.urls) as target,
            aiohttp.ClientSession(target.url, raise_for_status=True) as session,
        ):
            steady = {"model": MODEL, "prompt": "Go on", "max_tokens": 8000, "stream": True}
            async with session.post("/v1/completions", json=steady) as stream:
                await stream.content.readany()
                sending = asyncio.create_task(send(target.url, long, LONG_PROMPTS, limit=LIMIT_SECONDS))
                slowest = asyncio.create_task(_slowest_health(session, sending))
                times = [time.monotonic()]
                while not sending.done() and await stream.content.readany():
                    times.append(time.monotonic())
            health.add(name, 1000 * await slowest)
            if (statuses := {reply.status for reply in await sending}) != {400}:
                raise Invalid(f"{name} answered the long prompts with {statuses}")
            gap.add(name, 1000 * max(later - earlier for earlier, later in pairwise(times)))
    return [gap, health]


async def _slowest_health(session: aiohttp.ClientSession, until: asyncio.Task[object]) -> float:
    slowest = 0.0
    while not until.done():
        asked = time.monotonic()
        async with session.get("/health"):
            slowest = max(slowest, time.monotonic() - asked)
        await asyncio.wait([until], timeout=0.01)
    return slowest


CASES = {"worker-death": worker_death, "long-prompts": long_prompts}
