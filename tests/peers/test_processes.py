"""`herder launch --processes`, as one gateway."""

import asyncio
import signal

import psutil
import pytest

from herder import Gateway, GatewaySettings, SetupError
from tests.cli.commands import FREE_PORTS, run, until_gone
from tests.discovery.fleets import until_answering
from tests.media.checkpoints import write_qwen
from tests.peers.hearing import heard_by
from tests.server.responses.agent import RESPONSES, create, read_until
from tests.server.rig import eventually
from tests.server.test_media import ask
from tests.server.test_media_budget import IMAGE, ONE_IMAGE

pytestmark = pytest.mark.slow


class Pair:
    """A gateway of two processes, and for each of them a client whose connections it holds."""

    def __init__(self, rig, running, url, metrics_url):
        self.rig, self.running, self.url, self.metrics_url = rig, running, url, metrics_url

    @property
    def processes(self):
        return sorted(self.running.process.children(), key=psutil.Process.create_time)

    async def client_of(self, process, connections=4):
        client, others = await self.rig.client(self.url, self.metrics_url), set(self.processes) - {process}
        for other in others:
            other.suspend()
        try:
            await asyncio.gather(*(client.get("/health") for _ in range(connections)))
        finally:
            for other in others:
                other.resume()
        return client

    async def clients(self):
        return [await self.client_of(process) for process in self.processes]


@pytest.fixture
def launch(rig, start):
    async def launch(*flags):
        running = start("launch", "--processes", "2", *FREE_PORTS, *flags)
        found = await asyncio.to_thread(running.expect, r"listening on (\S+), metrics on (\S+)")
        return Pair(rig, running, *found.groups())

    return launch


async def test_they_have_one_view_one_limit_and_summed_metrics(rig, launch):
    pair = await launch("--max-concurrent-requests", "2", "--queue-size", "0")
    one, other = both = await pair.clients()
    workers = [await rig.worker("http") for _ in range(3)]
    for worker, client in zip(workers, [one, other, one], strict=True):
        await client.post("/workers", {"url": worker.url})
    for client in both:
        await client.until_statuses(*["ready"] * 3)
    assert [each["id"] for each in await one.workers()] == [each["id"] for each in await other.workers()]

    for topic in range(3):
        messages, served_by = [{"role": "user", "content": f"Topic {topic}. " * 200}], set()
        for client, peer in (both, both[::-1]):
            reply = await heard_by(peer, workers, client.chat(messages=messages))
            served_by.add(reply.headers["x-smg-routed-worker-id"])
        assert len(served_by) == 1
    assert len((await one.get("/routing/requests")).data["requests"]) == 6

    for worker in workers:
        worker.hold()
    held = [asyncio.create_task(client.chat()) for client in both]
    await eventually(lambda: sum(worker.running for worker in workers) == 2)
    assert [(await client.chat()).status for client in both] == [429, 429]

    async def each_sees_both():
        return [sum(await client.loads()) for client in both] == [2, 2]

    await eventually(each_sees_both)
    counts = (
        "smg_worker_requests_total",
        "smg_worker_requests_active",
        "smg_worker_health",
        "herder_processes",
    )
    assert [await one.metric(name) for name in counts] == [8, 2, 3, 2]

    pair.running.signal(signal.SIGINT)
    processes = [process.pid for process in pair.processes]

    async def draining():
        return [(await client.get("/readiness")).status for client in both] == [503, 503]

    await eventually(draining)
    for worker in workers:
        worker.release()
    assert [(await each).status for each in held] == [200, 200]
    assert await asyncio.to_thread(pair.running.wait) == 0
    until_gone(*processes)


async def test_they_have_one_media_budget_and_a_replica_has_another(rig, launch, redis_server, tmp_path):
    worker = await rig.worker(tokenizer=write_qwen(tmp_path), vision=True)
    flags = ["--worker-urls", worker.url, "--multimodal-max-inflight-bytes", str(ONE_IMAGE)]
    flags += ["--state-url", redis_server.empty_database()["redis_url"]]
    one, other = await (await launch(*flags)).clients()
    replica = await rig.client((await launch(*flags)).url)
    for client in (one, other, replica):
        await until_answering(client)
    hold, earlier = worker.hold(times=1), len(worker.calls)
    first = asyncio.create_task(ask(one, IMAGE))
    await worker.until(lambda: len(worker.calls) > earlier)

    assert (await ask(other, IMAGE)).data["error"]["code"] == "multimodal_inflight_budget"
    assert (await ask(replica, IMAGE)).status == 200
    hold.release()
    assert [(await first).status, (await ask(other, IMAGE)).status] == [200, 200]


async def test_a_response_is_followed_and_cancelled_through_the_other(rig, launch):
    worker = await rig.worker()
    one, other = await (await launch("--worker-urls", worker.url)).clients()
    await one.until_statuses("ready")
    worker.hold(after=2)
    path = f"{RESPONSES}/{(await create(one, background=True))['id']}"

    async with other.session.get(f"{other.url}{path}?stream=true") as stream:
        await read_until(stream, "response.output_text.delta")
        assert (await other.post(f"{path}/cancel")).data["status"] == "cancelled"
        await read_until(stream, "response.incomplete")
    await worker.until(lambda: worker.calls[0].aborted)


async def test_a_dead_process_is_replaced_and_what_it_held_is_freed(rig, launch):
    worker = await rig.worker()
    pair = await launch("--max-concurrent-requests", "1")
    doomed, survivor = await pair.clients()
    await doomed.post("/workers", {"url": worker.url})
    await doomed.until_statuses("ready")
    worker.hold(times=1)
    lost = asyncio.create_task(doomed.chat())
    await survivor.until_loads(1)
    assert await survivor.metric("smg_worker_requests_total") == 1

    pair.processes[0].kill()

    await asyncio.gather(lost, return_exceptions=True)
    await survivor.until_loads(0)
    assert (await survivor.chat()).status == 200
    await asyncio.to_thread(pair.running.expect, "gateway process 1 was killed.*is back")
    reborn = await pair.client_of(pair.processes[1])
    assert (await reborn.chat()).status == 200
    assert await reborn.metric("smg_worker_requests_total") == 3

    processes = [process.pid for process in pair.processes]
    pair.running.process.kill()
    until_gone(*processes)


async def test_changes_to_the_fleet_outlast_the_death_of_every_process(rig, launch):
    added, drained, deleted = [await rig.worker("http") for _ in range(3)]
    pair = await launch("--worker-urls", drained.url, deleted.url)
    client = await rig.client(pair.url)
    ids = {each["url"]: each["id"] for each in await client.workers()}
    await client.post("/workers", {"url": added.url})
    await client.post(f"/workers/{ids[drained.url]}/drain")
    await client.send("DELETE", f"/workers/{ids[deleted.url]}")

    for process in pair.processes:
        process.kill()
    await asyncio.to_thread(pair.running.expect, "is back.*is back")

    async def all_have_the_changes():
        fleets = [{each["url"]: each["status"] for each in await one.workers()} for one in reborn]
        return fleets == [{added.url: "ready", drained.url: "draining"}] * 2

    reborn = await pair.clients()
    await eventually(all_have_the_changes)


async def test_they_need_nothing_in_the_temporary_folder(rig, launch, tmp_path, monkeypatch):
    (folder := tmp_path / ("long" * 30)).mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    pair = await launch()
    folder.rmdir()

    pair.processes[0].kill()

    await asyncio.to_thread(pair.running.expect, "gateway process 1 was killed.*is back")
    assert await (await rig.client(pair.url, pair.metrics_url)).metric("herder_processes") == 2


async def test_an_added_tokenizer_reaches_every_process_and_a_replacement(rig, launch):
    tokenizer, pair = (await rig.worker()).tokenizer, await launch()
    one, other = await pair.clients()

    async def until_tokenizes(client, expected):
        async def gives():
            reply = await client.post("/v1/tokenize", {"model": "added", "prompt": "hello"})
            return reply.data.get("tokens") == expected

        await eventually(gives)

    added = (await one.post("/v1/tokenizers", {"name": "added", "source": str(tokenizer.folder)})).data
    await until_tokenizes(other, list(tokenizer.encode("hello")))

    pair.processes[0].kill()
    await asyncio.to_thread(pair.running.expect, "gateway process 1 was killed.*is back")
    survivor, reborn = await pair.clients()
    await until_tokenizes(reborn, list(tokenizer.encode("hello")))

    assert (await reborn.send("DELETE", f"/v1/tokenizers/{added['id']}")).status == 200
    await until_tokenizes(survivor, None)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--processes", "many"), "takes auto or a number"),
        (("--processes", "2", "--history-backend", "memory"), "cannot share"),
        (("--processes", "2", "--worker-urls", "ipc:///nonexistent/engine"), "one process only"),
    ],
)
def test_what_cannot_be_shared_is_refused_once(flags, cause):
    status, _, errors = run("launch", *FREE_PORTS, *flags)
    assert (status != 0, errors.count(cause)) == (True, 1), errors


def test_the_python_api_runs_one_process():
    with pytest.raises(SetupError, match="herder launch"):
        Gateway(GatewaySettings(processes="2"))
