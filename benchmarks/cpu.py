"""The gateway's CPU time, for each streamed token and for each request."""

import asyncio
import random
import statistics
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

from benchmarks.case import Figure, Invalid, Options
from benchmarks.client import Chat, Reply, faults, send
from benchmarks.inputs import prose, smollm_tokenizer
from benchmarks.processes import MODEL, Gateway, Workers, engine_flags, gateway, workers
from herder.sim.engine import EngineModel

STREAMS = 64
OUTPUT_TOKENS = 256
PROMPT_TOKENS = 1000
PACED = EngineModel(step=0.015)
SLOWEST_PACE_MS = 15.75
ARRIVAL_SECONDS = 1
"""The worker's pace is judged after this, since tokenizing 64 prompts holds up its first steps."""
REQUESTS = 600
REQUEST_CONNECTIONS = 8
SHORT_REQUESTS = 4000
TURN_REQUESTS = 400
"""The machine's speed changes from second to second, so the gateways take turns within a round too."""
SHORT_PROMPT = 20
SHORT_REPLY = 4
CONVERSATIONS = 8
TURNS = 25
HISTORY_MESSAGES, MESSAGE_TOKENS = 40, 400
WARM_UP_TOKENS = 16
LIMIT_SECONDS = 120
MAX_MEGABYTES = 200
MAX_TOKEN_RATIO = {"http": 0.9, "grpc": 0.9, "zmq": 0.6}


def model_flags(protocol: str) -> list[str]:
    """A ZMQ engine does not name its model."""
    folder = str(smollm_tokenizer().folder)
    return ["--backend", "vllm", "--model-path", folder, "--model-alias", f"{MODEL}={folder}"] * (
        protocol == "zmq"
    )


@asynccontextmanager
async def bench(
    options: Options, protocol: str, model: EngineModel
) -> AsyncIterator[tuple[Workers, dict[str, Gateway]]]:
    """Both gateways stay up, so their turns follow each other closely."""
    folder = str(smollm_tokenizer().folder)
    # With KV events on, the idle gateway would work too.
    flags = ["--protocol", protocol, "--tokenizer-path", folder, "--no-kv-events", *engine_flags(model)]
    async with AsyncExitStack() as stack:
        count, own = len(options.gateways), model_flags(protocol)  # A ZMQ engine serves one gateway.
        fleet = await stack.enter_async_context(workers("--workers", str(count), *flags))
        pairs = zip(options.gateways, fleet.urls, strict=True)
        yield (
            fleet,
            {name: await stack.enter_async_context(gateway(name, [url], *own)) for name, url in pairs},
        )


def chats_of(
    count: int, output_tokens: int, seed: object, *, prompt_tokens: int = PROMPT_TOKENS, stream: bool = True
) -> list[Chat]:
    tokenizer, chance = smollm_tokenizer(), random.Random(str(seed))
    return [
        Chat.of(prose(prompt_tokens, tokenizer, chance), output_tokens, tokenizer, stream=stream)
        for _ in range(count)
    ]


async def spend(
    target: Gateway, chats: Sequence[Chat], connections: int, ramp: float = 0
) -> tuple[float, list[Reply]]:
    before = target.process.cpu_seconds()
    replies = await send(target.url, chats, connections, ramp=ramp, limit=LIMIT_SECONDS)
    spent = target.process.cpu_seconds() - before
    if wrong := faults(replies):
        raise Invalid(
            f"{len(wrong)} of {target.name}'s {len(replies)} replies were wrong; the first: {wrong[0]}"
        )
    return spent, replies


def _memory(gateways: dict[str, Gateway]) -> Figure:
    peaks = {name: [each.process.peak_bytes() / 1e6] for name, each in gateways.items()}
    return Figure("Peak memory", "MB", peaks, max_value=MAX_MEGABYTES)


async def _per_token(options: Options, protocol: str) -> list[Figure]:
    cpu = Figure("CPU per streamed token", "µs", max_ratio=MAX_TOKEN_RATIO[protocol])
    # Tokens that arrive in bunches cost a gateway less, so a run that fell behind proves nothing.
    worker_pace = Figure("Worker's step", "ms", max_value=SLOWEST_PACE_MS, binds_all=True)
    client_pace = Figure("Time per token at the client", "ms", max_value=SLOWEST_PACE_MS, binds_all=True)
    async with bench(options, protocol, PACED) as (fleet, gateways):
        for each in gateways.values():
            await spend(each, chats_of(STREAMS, WARM_UP_TOKENS, "warm-up"), STREAMS)
        for number, name in options.turns():
            chats = chats_of(STREAMS, OUTPUT_TOKENS, number)
            spending = asyncio.create_task(spend(gateways[name], chats, STREAMS))
            await asyncio.wait([spending], timeout=ARRIVAL_SECONDS)
            before = (await fleet.stats())[place := options.gateways.index(name)]
            spent, replies = await spending
            after = (await fleet.stats())[place]
            steps, lost = (after["totals"][key] - before["totals"][key] for key in ("steps", "lost_seconds"))
            seconds = statistics.median((reply.ended or 0) - reply.first_byte for reply in replies)
            cpu.add(name, spent / (STREAMS * OUTPUT_TOKENS) * 1e6)
            worker_pace.add(name, (PACED.step + lost / steps) * 1000)
            client_pace.add(name, seconds / (OUTPUT_TOKENS - 1) * 1000)
        return [cpu, worker_pace, client_pace, _memory(gateways)]


async def http_tokens(options: Options) -> list[Figure]:
    """CPU per streamed token from an HTTP worker: 64 streams of 256 tokens, 15 ms apart."""
    return await _per_token(options, "http")


async def grpc_tokens(options: Options) -> list[Figure]:
    """The same from a gRPC worker."""
    return await _per_token(options, "grpc")


async def zmq_tokens(options: Options) -> list[Figure]:
    """The same from a ZMQ worker, which sends each step's tokens in one message."""
    return await _per_token(options, "zmq")


async def _per_request(options: Options, protocol: str, cpu: Figure, count: int, tokens: int) -> Figure:
    """Fills in `cpu`, and gives the memory."""

    def chats(count: int, seed: object) -> list[Chat]:
        return chats_of(count, SHORT_REPLY, seed, prompt_tokens=tokens, stream=False)

    async with bench(options, protocol, EngineModel()) as (_, gateways):
        for each in gateways.values():
            await spend(each, chats(count // 4, "warm-up"), REQUEST_CONNECTIONS)
        parts = count // TURN_REQUESTS
        spent: dict[tuple[int, str], float] = defaultdict(float)
        for turn, name in replace(options, rounds=options.rounds * parts).turns():
            seconds, _replies = await spend(gateways[name], chats(count // parts, turn), REQUEST_CONNECTIONS)
            spent[turn // parts, name] += seconds
        for (_round, name), seconds in spent.items():
            cpu.add(name, seconds / count * 1e6)
        return _memory(gateways)


async def grpc_requests(options: Options) -> list[Figure]:
    """CPU per gRPC request, for distinct 1k-token prompts with 4-token replies."""
    cpu = Figure("CPU per 1k-token request", "µs", max_ratio=0.5)
    return [cpu, await _per_request(options, "grpc", cpu, REQUESTS, PROMPT_TOKENS)]


async def _short(protocol: str, options: Options) -> list[Figure]:
    cpu = Figure(f"CPU per short request, {protocol}", "µs", max_ratio=1)
    await _per_request(options, protocol, cpu, SHORT_REQUESTS, SHORT_PROMPT)
    return [cpu]


async def short_requests(options: Options) -> list[Figure]:
    """CPU per request on each lane, for distinct 20-token prompts with 4-token replies."""
    return [row for protocol in MAX_TOKEN_RATIO for row in await _short(protocol, options)]


async def next_turns(options: Options) -> list[Figure]:
    """CPU for the next turn of a 16k-token conversation over gRPC."""
    cpu, tokenizer = Figure("CPU per next turn", "µs", max_ratio=1), smollm_tokenizer()

    def turns(seed: str) -> list[Chat]:
        chance = random.Random(seed)
        sizes = [MESSAGE_TOKENS] * (HISTORY_MESSAGES + 1) + [SHORT_PROMPT] * 2 * TURNS
        messages = [
            {"role": "assistant" if place % 2 else "user", "content": prose(size, tokenizer, chance)}
            for place, size in enumerate(sizes)
        ]
        ends = range(HISTORY_MESSAGES + 1, len(sizes) + 1, 2)
        return [Chat.of(messages[:end], SHORT_REPLY, tokenizer, stream=False) for end in ends]

    rounds = [
        list(zip(*(turns(f"{number} {user}") for user in range(CONVERSATIONS)), strict=True))
        for number in range(options.rounds)
    ]
    async with bench(options, "grpc", EngineModel()) as (_, gateways):
        for number, name in options.turns():
            first, *later = rounds[number]
            await spend(gateways[name], first, CONVERSATIONS)
            spent, replies = await spend(
                gateways[name], [chat for turn in later for chat in turn], CONVERSATIONS // 2
            )
            cpu.add(name, spent / len(replies) * 1e6)
    return [cpu]


async def start_up(options: Options) -> list[Figure]:
    """Time from launch to the first answer from a gRPC worker, and the memory by then."""
    ready = Figure("Time until ready", "s", max_value=2)
    memory = Figure("Peak memory", "MB", max_value=MAX_MEGABYTES)
    async with workers(
        "--tokenizer-path", str(smollm_tokenizer().folder), *engine_flags(EngineModel())
    ) as fleet:
        for _, name in options.turns():
            async with gateway(name, fleet.urls) as started:
                ready.add(name, started.ready_seconds)
                memory.add(name, started.process.peak_bytes() / 1e6)
    return [ready, memory]


CASES = {
    "cpu-http": http_tokens,
    "cpu-grpc": grpc_tokens,
    "cpu-zmq": zmq_tokens,
    "cpu-request": grpc_requests,
    "cpu-short": short_requests,
    "cpu-turn": next_turns,
    "start-up": start_up,
}
