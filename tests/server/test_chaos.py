"""Real processes, killed with SIGKILL under load."""

import asyncio
import itertools
import random

import pytest

from herder.sim.answer import expected_text
from herder.sim.vocabulary import random_text
from tests.cli.commands import FREE_PORTS
from tests.ports import free_port
from tests.server.rig import events_of, eventually, streamed_text

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"
USERS = 32
MOST_REQUESTS = 20_000
TOKENS = 48


async def launch(rig, start, *urls_and_flags, workers):
    gateway = start("launch", *FREE_PORTS, "--worker-urls", *urls_and_flags)
    client = await rig.client(*gateway.expect(r"listening on (\S+), metrics on (\S+)\n").groups())
    await client.until_statuses(*["ready"] * workers)
    return client


def start_sim(start, *flags):
    sim = start("sim", "--workers", 1, "--control-port", 0, "--step-ms", 5, "--prefill-rate", 0, *flags)
    sim.control, sim.url = sim.expect(r"Control at (\S+)\nWorkers ready at (\S+)\n").groups()
    return sim


class Crowd:
    """A quarter of its requests are abandoned: before the reply, in the middle, or never read."""

    def __init__(self, client):
        self.client = client
        self.numbers = itertools.count()
        self.whole = 0
        self.wrong = []
        self.unread = []
        self.stopping = False

    async def user(self):
        while not self.stopping and (number := next(self.numbers)) < MOST_REQUESTS:
            chance = random.Random(number)
            messages = [{"role": "user", "content": random_text(60, number)}]
            body = {"messages": messages, "max_tokens": TOKENS, "stream": chance.random() < 0.7}
            await (self.abandon(body, chance) if chance.random() < 0.25 else self.stay(body))

    async def abandon(self, body, chance):
        _, writer = await self.client.open_raw(CHAT, body | {"max_tokens": 30_000})
        writer.transport.pause_reading()
        await asyncio.sleep(chance.random() * 0.2)
        if chance.random() < 0.2 and len(self.unread) < 16:
            self.unread.append(writer)
        else:
            writer.transport.abort()

    async def stay(self, body):
        reply = await self.client.post(
            CHAT, body | {"stream_options": {"include_usage": True}} if body["stream"] else body
        )
        expected = expected_text(body["messages"], TOKENS), TOKENS
        if reply.status == 200 and not body["stream"]:
            got = reply.data["choices"][0]["message"]["content"], reply.data["usage"]["completion_tokens"]
        elif (events := events_of(reply.raw))[-1:] == ["[DONE]"]:
            got = streamed_text(events), events[-2]["usage"]["completion_tokens"]
        else:
            got = None
        self.whole += got == expected
        self.wrong += [reply.raw[-300:]] * (got != expected)

    async def served(self, more):
        goal = self.whole + more
        await eventually(lambda: self.whole >= goal or self.wrong, seconds=120)


async def test_every_client_that_stays_gets_its_whole_answer(rig, start):
    ports = [free_port() for _ in range(3)]
    sims = [start_sim(start, "--base-port", port) for port in ports]
    client = await launch(rig, start, *(sim.url for sim in sims), workers=3)
    crowd = Crowd(client)
    users = asyncio.gather(*(crowd.user() for _ in range(USERS)))

    await crowd.served(100)
    sims[0].process.kill()
    await crowd.served(100)
    sims[0] = await asyncio.to_thread(start_sim, start, "--base-port", ports[0])
    await client.until_statuses("ready", "ready", "ready")
    before = await client.metric("smg_worker_requests_total", worker=sims[0].url)
    await crowd.served(100)
    crowd.stopping = True
    await users
    for writer in crowd.unread:
        writer.transport.abort()

    async def nothing_runs():
        stats = [await (await client.session.get(f"{sim.control}/stats")).json() for sim in sims]
        return [each["workers"][0]["running"] for each in stats] == [0, 0, 0]

    assert crowd.wrong == []
    assert crowd.unread
    assert await client.metric("herder_migrations_total") > 0
    assert await client.metric("smg_worker_requests_total", worker=sims[0].url) > before
    await client.until_loads(0, 0, 0)
    await eventually(nothing_runs)


async def test_killing_a_real_worker_leaves_greedy_output_unchanged(rig, start, smollm):
    workers = [
        start("worker", smollm, "--port", 0, "--threads", 1, "--served-model-name", "m") for _ in range(2)
    ]
    urls = [worker.expect(r"grpc://[\d.:]+")[0] for worker in workers]
    client = await launch(rig, start, *urls, "--policy", "passthrough", workers=2)
    messages = [{"role": "user", "content": "Tell a long story about a sheep."}]
    request = {"model": "m", "messages": messages, "temperature": 0, "max_tokens": 40}
    unbroken = await client.openai.chat.completions.create(**request)

    chunks = []
    options = {"stream": True, "stream_options": {"include_usage": True}}
    async for chunk in await client.openai.chat.completions.create(**request, **options):
        chunks.append(chunk)
        if len(chunks) == 6:
            workers[0].process.kill()

    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
    assert text == unbroken.choices[0].message.content
    assert chunks[-1].usage.total_tokens == unbroken.usage.total_tokens
    assert await client.metric("herder_migrations_total") == 1
