"""The time that a gateway adds, and the tokens that it can carry."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import AsyncExitStack
from dataclasses import replace

from benchmarks.case import Figure, Invalid, Options
from benchmarks.client import Chat, Reply, faults, send
from benchmarks.cpu import LIMIT_SECONDS, bench, chats_of, model_flags, spend
from benchmarks.inputs import smollm_tokenizer
from benchmarks.processes import gateway
from benchmarks.report import percentile
from herder.sim.engine import EngineModel
from herder.sim.worker import SimWorker

PROTOCOLS = ("http", "grpc", "zmq")
REQUESTS = 1000
IDLE_TOKENS = 200
SATURATING_STREAMS, SATURATING_TOKENS = 256, 512


class _Stamped(list[int]):
    """The tokens that a worker has sent, and when."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def extend(self, ids: Iterable[int]) -> None:
        for token in ids:
            self.append(token)
            self.times.append(time.monotonic())

    def __iadd__(self, ids: Iterable[int]) -> "_Stamped":  # type: ignore[override,misc]
        self.extend(ids)
        return self


def _checked(replies: list[Reply]) -> list[Reply]:
    if wrong := faults(replies):
        raise Invalid(f"a reply was wrong: {wrong[0]}")
    return replies


async def requests(options: Options) -> list[Figure]:
    """The time added to a short request to an HTTP worker, one at a time."""
    rows = {share: Figure(f"Added to a request, p{share}", "ms") for share in (50, 99)}
    chats = chats_of(REQUESTS, 4, "latency", prompt_tokens=20, stream=False)

    async def durations(url: str) -> list[float]:
        replies = _checked(await send(url, chats, 1, limit=LIMIT_SECONDS))
        return [1000 * ((reply.ended or 0) - reply.sent) for reply in replies]

    async with bench(options, "http", EngineModel()) as (fleet, gateways):
        for each in gateways.values():
            await durations(each.url)
        for _, name in options.turns():
            direct, through = await durations(fleet.urls[0]), await durations(gateways[name].url)
            for share, row in rows.items():
                row.add(name, percentile(through, share) - percentile(direct, share))
    return list(rows.values())


async def idle_stream(options: Options) -> list[Figure]:
    """From a worker making a token to the client having it, on an idle gateway: more than it adds."""
    rows, tokenizer = [], smollm_tokenizer()
    chat = Chat.of("Hello", IDLE_TOKENS, tokenizer)
    for protocol in PROTOCOLS:
        middle = Figure(f"A token's way, {protocol}, p50", "ms", max_value=1)
        tail = Figure(f"A token's way, {protocol}, p99", "ms")
        async with AsyncExitStack() as stack:
            pairs = {}
            for name in options.gateways:
                worker = SimWorker(protocol, tokenizer=tokenizer.folder, engine=EngineModel(step=0.015))
                await stack.enter_async_context(worker)
                pairs[name] = (
                    worker,
                    await stack.enter_async_context(gateway(name, [worker.url], *model_flags(protocol))),
                )
            for _, name in options.turns():
                worker, target = pairs[name]
                worker.reset()
                hold = worker.hold(times=1)
                sending = asyncio.create_task(send(target.url, [chat], 1, limit=LIMIT_SECONDS))
                (await worker.called()).sent = made = _Stamped()
                hold.release()
                (reply,) = _checked(await sending)
                delays = [
                    1000 * (got - sent) for sent, got in zip(made.times, reply.token_times(), strict=True)
                ]
                middle.add(name, percentile(delays[1:], 50))
                tail.add(name, percentile(delays[1:], 99))
        rows += middle, tail
    return rows


async def saturation(options: Options) -> list[Figure]:
    """Tokens a second from workers that never wait. They and the client share the gateway's machine."""
    rows = []
    for protocol in PROTOCOLS:
        rate = Figure(f"Tokens a second, {protocol}", "/s")
        busy = Figure(f"Cores that the gateway used, {protocol}", "")
        chats = chats_of(SATURATING_STREAMS, SATURATING_TOKENS, "saturation", prompt_tokens=20)
        async with bench(options, protocol, replace(EngineModel(), max_running=SATURATING_STREAMS)) as (
            _,
            gateways,
        ):
            for _, name in options.turns():
                spent, replies = await spend(gateways[name], chats, SATURATING_STREAMS)
                seconds = max(each.ended or 0 for each in replies) - min(each.sent for each in replies)
                rate.add(name, SATURATING_STREAMS * SATURATING_TOKENS / seconds)
                busy.add(name, spent / seconds)
        rows += rate, busy
    return rows


CASES = {"latency-request": requests, "latency-token": idle_stream, "saturation": saturation}
