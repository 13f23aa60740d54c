"""A real gateway on loopback, in front of simulated workers."""

import asyncio
import contextlib
import json
from urllib.parse import urlsplit

import aiohttp
import openai
from aiohttp import test_utils, web
from prometheus_client.parser import text_string_to_metric_families

from herder import Gateway, GatewaySettings
from herder.sim.worker import SimWorker

HELLO = [{"role": "user", "content": "hello"}]


async def eventually(check, seconds=30):
    """Polls a function, which may be async, until it gives something true."""
    async with asyncio.timeout(seconds):
        while True:
            result = check()
            if result := await result if asyncio.iscoroutine(result) else result:
                return result
            await asyncio.sleep(0.01)


def events_of(text):
    """The data of each server-sent event, parsed unless it is `[DONE]`."""
    data = [line[5:].strip() for line in text.split("\n") if line.startswith("data:")]
    return [each if each == "[DONE]" else json.loads(each) for each in data]


def streamed_text(events):
    choices = [choice for event in events if event != "[DONE]" for choice in event.get("choices", [])]
    return "".join(choice.get("text") or choice.get("delta", {}).get("content") or "" for choice in choices)


class Client:
    def __init__(self, url, session, metrics_url=None):
        self.url = url
        self.metrics_url = metrics_url
        self.session = session
        self.openai = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0)

    async def send(self, method, path, body=None, **options):
        """The reply, read to its end, with `raw` as text and `data` parsed where it is JSON."""
        if body is not None:
            options["data" if isinstance(body, bytes) else "json"] = body
        async with self.session.request(method, self.url + path, **options) as reply:
            reply.raw = await reply.text()
            reply.data = json.loads(reply.raw) if reply.content_type == "application/json" else None
            return reply

    def get(self, path, **options):
        return self.send("GET", path, **options)

    def post(self, path, body=None, **options):
        return self.send("POST", path, body, **options)

    def chat(self, headers=None, **fields):
        return self.post(
            "/v1/chat/completions", {"model": "sim", "messages": HELLO, **fields}, headers=headers
        )

    async def open_raw(self, path, body, sock=None):
        """Sends a request on a socket of its own, and reads nothing."""
        address = urlsplit(self.url)
        where = {"sock": sock} if sock else {"host": address.hostname, "port": address.port}
        reader, writer = await asyncio.open_connection(**where)
        data = json.dumps(body).encode()
        writer.write(
            b"POST %b HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n" % (path.encode(), len(data))
        )
        writer.write(data)
        return reader, writer

    async def workers(self, **options):
        return (await self.get("/workers", **options)).data["workers"]

    async def loads(self):
        return [worker["load"] for worker in await self.workers()]

    async def until_loads(self, *loads):
        async def reached():
            return await self.loads() == list(loads)

        await eventually(reached)

    async def until_statuses(self, *statuses, **options):
        async def reached():
            return [worker["status"] for worker in await self.workers(**options)] == list(statuses)

        await eventually(reached)

    async def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        async with self.session.get(self.metrics_url) as reply:
            families = text_string_to_metric_families(await reply.text())
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    async def until_metric(self, name, value, **labels):
        async def reached():
            return await self.metric(name, **labels) == value

        await eventually(reached)


class Rig:
    """Starts things, and stops them when the test ends."""

    def __init__(self, stack):
        self.stack = stack

    async def worker(self, protocol="grpc", **options):
        return await self.stack.enter_async_context(SimWorker(protocol, **options))

    async def serve(self, *routes):
        """The URL of an upstream that a test writes itself."""
        app = web.Application()
        app.add_routes(routes)
        server = await self.stack.enter_async_context(test_utils.TestServer(app, host="127.0.0.1"))
        return f"http://127.0.0.1:{server.port}"

    async def client(self, url, metrics_url=None):
        connector = aiohttp.TCPConnector(limit=0)
        session = await self.stack.enter_async_context(aiohttp.ClientSession(connector=connector))
        client = Client(url, session, metrics_url)
        self.stack.push_async_callback(client.openai.close)
        return client

    async def gateway(self, *workers, wait=True, **settings):
        """A client of a new gateway in front of these workers or URLs."""
        urls = tuple(getattr(worker, "url", worker) for worker in workers)
        defaults = {"port": 0, "prometheus_port": 0, "shutdown_grace_period_secs": 0, "worker_urls": urls}
        gateway = await self.stack.enter_async_context(Gateway(GatewaySettings(**defaults | settings)))
        client = await self.client(gateway.url, gateway.metrics_url)
        if wait and workers:
            key = settings.get("api_key")
            await client.until_statuses(*["ready"] * len(workers), headers={"x-api-key": key} if key else {})
            await asyncio.wait_for(gateway.wait_ready(), 60)
        return client


@contextlib.asynccontextmanager
async def open_rig():
    async with contextlib.AsyncExitStack() as stack:
        yield Rig(stack)
