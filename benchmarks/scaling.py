"""Two processes and two replicas beside one gateway, and a light tenant beside a flooding one."""

import asyncio
import itertools
import shutil
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from urllib.parse import urlsplit

import psutil

from benchmarks.case import Figure, Invalid, Options
from benchmarks.client import Chat, faults, send
from benchmarks.cpu import OUTPUT_TOKENS, PACED, STREAMS, WARM_UP_TOKENS, chats_of, spend
from benchmarks.inputs import smollm_tokenizer
from benchmarks.processes import MODEL, Gateway, engine_flags, free_ports, gateway, running, workers
from benchmarks.report import percentile
from benchmarks.routing import FIRST_SEED, TRACES, trace_of
from herder.core.errors import SetupError
from herder.sim.engine import EngineModel
from herder.sim.load import presets
from herder.sim.load.endpoint import Endpoint
from herder.sim.load.live import drive
from herder.sim.load.workload import Workload
from herder.sim.tokenizer import SimTokenizer

ONE = "one process"
LEAST_SHARE = 0.2
"""Of the CPU time, for the less busy of two. Below it, the run says nothing of how two share the work."""
PLACES, FLOODERS, LIGHT_REQUESTS, REPLY_TOKENS = 4, 64, 100, 16


def _times(targets: Sequence[Gateway]) -> list[float]:
    roots = [psutil.Process(target.process.pid) for target in targets]
    return [sum(one.cpu_times()[:2]) for one in (roots if len(roots) > 1 else roots[0].children())]


def _check_shared(before: list[float], after: list[float]) -> None:
    spent = [end - start for start, end in zip(before, after, strict=True)]
    if len(spent) != 2 or min(spent) < LEAST_SHARE * sum(spent):
        raise Invalid(f"the two did not share the work: their CPU seconds were {spent}")


async def processes_cpu(options: Options) -> list[Figure]:
    """CPU per streamed token with two processes and with one, from HTTP and gRPC workers."""
    rows = []
    for protocol in ("http", "grpc"):
        cpu = Figure(f"CPU per token, {protocol}", "µs", max_ratio=1.15, baseline=ONE)
        flags = "--protocol", protocol, "--tokenizer-path", str(smollm_tokenizer().folder), "--no-kv-events"
        async with (
            workers("--workers", "2", *flags, *engine_flags(PACED)) as fleet,
            gateway("herder", fleet.urls[:1]) as one,
            gateway("herder", fleet.urls[1:], "--processes", "2") as two,
        ):
            targets = {ONE: one, "herder": two}
            for each in targets.values():
                await spend(each, chats_of(STREAMS, WARM_UP_TOKENS, "warm-up"), STREAMS)
            before = _times([two])
            for number, name in replace(options, gateways=list(targets)).turns():
                spent, _ = await spend(targets[name], chats_of(STREAMS, OUTPUT_TOKENS, number), STREAMS)
                cpu.add(name, spent / (STREAMS * OUTPUT_TOKENS) * 1e6)
            _check_shared(before, _times([two]))
        rows.append(cpu)
    return rows


@asynccontextmanager
async def _balancer(urls: Sequence[str]) -> AsyncIterator[str]:
    """Gives each new connection to the next of them."""
    ports = itertools.cycle(urlsplit(url).port for url in urls)

    async def pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while data := await reader.read(2**18):
                writer.write(data)
        writer.close()

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        behind = await asyncio.open_connection("127.0.0.1", next(ports))
        await asyncio.gather(pump(reader, behind[1]), pump(behind[0], writer))

    server = await asyncio.start_server(connect, "127.0.0.1", 0, backlog=4096)
    try:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()


async def _hit_rate(workload: Workload, shape: str, protocol: str) -> float:
    async with AsyncExitStack() as stack:
        flags = "--workers", str(workload.workers), "--protocol", protocol, *engine_flags(workload.engine)
        fleet, own = await stack.enter_async_context(workers(*flags)), []
        if shape == "two processes":
            own = ["--processes", "2"]
        elif shape == "two replicas":
            if not shutil.which("redis-server"):
                raise SetupError("redis-server is not installed")
            (port,) = map(str, free_ports(1))
            await stack.enter_async_context(
                running(["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""])
            )
            own = ["--state-url", f"redis://127.0.0.1:{port}"]
        count = 2 if shape == "two replicas" else 1
        targets = [await stack.enter_async_context(gateway("herder", fleet.urls, *own)) for _ in range(count)]
        url = await stack.enter_async_context(_balancer([each.url for each in targets]))
        await asyncio.sleep(2)  # For the second process, and for the subscriptions to cache events.
        await fleet.control("warm-up")
        before = _times(targets)
        summary = await drive(workload, Endpoint(url, "completions", MODEL))
        if shape != ONE:
            _check_shared(before, _times(targets))
        if summary.failed > summary.unanswered:
            raise Invalid(f"{summary.failed} requests failed: {summary.errors}")
        return 100 * (summary.hit_rate or 0)


async def hit_rates(options: Options) -> list[Figure]:
    """The traces' cache hit rate with two processes and two replicas. HTTP workers send no cache events."""
    rows = []
    for trace, protocol in [*((trace, "grpc") for trace in TRACES), ("agent", "http")]:
        shapes = {
            shape: Figure(f"{trace}, {protocol}: hit rate with {shape}", "%", min_ratio=0.95, baseline=ONE)
            for shape in ("two processes", "two replicas")
        }
        for number in range(options.rounds):
            workload = presets.preset(trace, trace_of(trace), seed=FIRST_SEED + number)
            alone = await _hit_rate(workload, ONE, protocol)
            for shape, figure in shapes.items():
                figure.add(ONE, alone)
                figure.add("herder", await _hit_rate(workload, shape, protocol))
        rows += shapes.values()
    return rows


async def flood(options: Options) -> list[Figure]:
    """A light tenant's p99 time to first token, while another keeps 64 requests at 4 places."""
    first = Figure("Light tenant's p99 time to first token", "ms", baseline="alone")
    excess = Figure("Its growth, in service times of one request", "", max_value=1)
    chat = Chat.of("Hello there", REPLY_TOKENS, SimTokenizer())
    light, heavy = (chat.with_header(f"x-api-key: {key}") for key in ("light", "heavy"))

    async def visits(url: str) -> tuple[float, float]:
        """The p99 wait for the first token, and the median time from then to the last."""
        waits, services = [], []
        for number in range(LIGHT_REQUESTS):
            await asyncio.sleep(number % 7 / 100)
            sent = time.monotonic()
            (reply,) = replies = await send(url, [light], 1, limit=60)
            if wrong := faults(replies):
                raise Invalid(f"the light tenant's reply was wrong: {wrong[0]}")
            waits.append(reply.first_byte - sent)
            services.append((reply.ended or 0) - sent)
        return 1000 * percentile(waits, 99), 1000 * percentile(services, 50)

    flags = (
        "--max-concurrent-requests",
        str(PLACES),
        "--trust-tenant-header",
        "--tenant-header-name",
        "x-api-key",
    )
    async with (
        workers(*engine_flags(EngineModel(step=0.01))) as fleet,
        gateway("herder", fleet.urls, *flags) as target,
    ):
        for _ in range(options.rounds):
            alone, service = await visits(target.url)
            flooding = asyncio.create_task(send(target.url, [heavy] * 20_000, FLOODERS, limit=300))
            await asyncio.sleep(0.5)
            flooded, _ = await visits(target.url)
            if not flooding.cancel():
                raise Invalid("the flood ended early")
            await asyncio.wait([flooding])
            first.add("alone", alone)
            first.add("herder", flooded)
            excess.add("herder", (flooded - alone) / service)
    return [first, excess]


CASES = {"scaling-cpu": processes_cpu, "scaling-hits": hit_rates, "tenants": flood}
