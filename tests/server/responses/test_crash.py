"""What is left after `kill -9` of a real gateway."""

import asyncio
import contextlib

import aiohttp
import pytest

from tests.api.responses.legality import check_stream, parse_stream
from tests.cli.commands import FREE_PORTS, Running
from tests.server.responses.agent import RESPONSES, create, read_until
from tests.server.rig import eventually
from tests.store.samples import LASTING, on

pytestmark = pytest.mark.slow


async def launch(rig, worker, storage, folder, name):
    flags = ["--worker-urls", worker.url, *(f"--{key.replace('_', '-')}={storage[key]}" for key in storage)]
    gateway = Running(folder / f"{name}.log", "launch", "--host", "127.0.0.1", *FREE_PORTS, *flags)
    rig.stack.callback(gateway.close)
    listening = await asyncio.to_thread(gateway.expect, r"listening on (http://127\.0\.0\.1:\d+)")
    client = await rig.client(listening[1])

    async def ready():
        return (await client.get("/readiness")).status == 200

    await eventually(ready, 120)
    return gateway, client


@on(*LASTING)
async def test_complete_responses_survive_and_a_cut_one_fails(rig, backend, storage, tmp_path):
    worker = await rig.worker()
    gateway, client = await launch(rig, worker, storage, tmp_path, "first")
    worker.hold(after=1, times=1)
    cut = await client.session.post(
        client.url + RESPONSES, json={"input": "a", "stream": True, "background": True}
    )
    seen = await read_until(cut, "response.output_text.delta")
    complete = []

    async def keep_asking(stream):
        with contextlib.suppress(aiohttp.ClientError):
            for _ in range(500):
                complete.append(await create(client, stream=stream))
                if len(complete) == 40:
                    gateway.process.kill()

    await asyncio.gather(*(keep_asking(stream) for stream in (False, True) * 2))
    cut.close()
    assert gateway.wait() == -9
    _, client = await launch(rig, worker, storage, tmp_path, "second")

    for response in complete:
        assert (await client.get(f"{RESPONSES}/{response['id']}")).data == response
    await create(client, previous_response_id=complete[-1]["id"])
    if backend != "sqlite":
        return  # There the cut one waits for its lease to run out, which the store's own tests shorten.
    path = f"{RESPONSES}/{seen[0]['response']['id']}"
    resumed = parse_stream((await client.get(f"{path}?stream=true&starting_after={len(seen) - 1}")).raw)
    assert (resumed[-1]["type"], resumed[-1]["sequence_number"]) == ("response.failed", len(seen))
    assert (
        check_stream(parse_stream((await client.get(f"{path}?stream=true")).raw))
        == (await client.get(path)).data
    )
