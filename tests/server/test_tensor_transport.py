"""Gateways in processes of their own, and a worker in this one."""

import contextlib
import signal

import numpy as np
import pytest
from PIL import Image

from herder.settings.transport import TransportSettings
from herder.wire.descriptor import Descriptor
from herder.wire.shm import PREFIX, SHM_FOLDER
from herder.wire.tensors import to_array
from tests.engines.media_rig import path_of
from tests.media.checkpoints import write_qwen
from tests.media.samples import data_url, saved
from tests.ports import free_port
from tests.server.rig import eventually

pytestmark = pytest.mark.slow

PULLING = TransportSettings(multimodal_tensor_transport="rdma")
RDMA = ("--multimodal-tensor-transport", "rdma", "--rdma-listen-ip", "127.0.0.1")
SHM = ("--multimodal-tensor-transport", "shm", "--multimodal-shm-cache-secs", 3600)
SIDE = 256
TENSOR_BYTES = SIDE * SIDE * 3 * 2 * 4


@pytest.fixture
def launch(rig, start):
    async def launch(worker, *flags):
        port, metrics_port = free_port(), free_port()
        running = start(
            "launch", "--worker-urls", worker.url, "--port", port, "--prometheus-port", metrics_port, *flags
        )
        client = await rig.client(f"http://127.0.0.1:{port}", f"http://127.0.0.1:{metrics_port}/metrics")
        client.running = running

        async def ready():
            assert running.process.poll() is None, running.output
            with contextlib.suppress(OSError):
                return (await client.get("/readiness")).status == 200

        await eventually(ready, 120)
        return client

    return launch


@pytest.fixture
def new_worker(rig, tmp_path):
    return lambda **options: rig.worker(vision=True, tokenizer=write_qwen(tmp_path / "qwen"), **options)


async def show(client, worker, seed, width=SIDE):
    """Sends a picture of noise, checks each value that the worker got, and returns the path."""
    pixels = np.random.default_rng(seed).integers(0, 256, (SIDE, width, 3), np.uint8)
    part = {"type": "image_url", "image_url": {"url": data_url(saved(Image.fromarray(pixels)))}}
    calls = len(worker.calls)

    reply = await client.chat(messages=[{"role": "user", "content": [part]}], max_tokens=1)

    assert (reply.status, len(worker.calls)) == (200, calls + 1), reply.raw
    patches = pixels.reshape(SIDE // 32, 2, 16, width // 32, 2, 16, 3).transpose(0, 3, 1, 4, 6, 2, 5)
    expected = np.repeat(patches.reshape(-1, 3, 1, 256), 2, axis=2).reshape(-1, 1536) / 127.5 - 1
    (item,) = worker.calls[-1].media
    np.testing.assert_allclose(to_array(item.encoder_input), expected, atol=1e-6)
    return path_of(worker.calls[-1])


async def pulled_bytes(client):
    return await client.metric("smg_mm_tensor_bytes_total", path="remote")


@pytest.mark.usefixtures("nixl_on_loopback")
async def test_a_worker_pulls_from_two_gateways_and_from_one_that_was_restarted(new_worker, launch):
    worker, port = await new_worker(transport=PULLING), free_port()
    flags = (*RDMA, "--rdma-listen-port", port)
    first, second = await launch(worker, *flags), await launch(worker, *flags)

    for seed, client in enumerate([first, second, first, second]):
        assert await show(client, worker, seed) == "remote"
    assert [await pulled_bytes(each) for each in (first, second)] == [2 * TENSOR_BYTES] * 2

    first.running.signal(signal.SIGKILL)
    first.running.wait()
    restarted = await launch(worker, *flags)

    assert await show(restarted, worker, 5) == "remote"
    assert Descriptor.decode(worker.calls[-1].request.mm_inputs.pixel_values.remote.descriptor).port == port
    assert await show(second, worker, 6) == "remote"
    assert await pulled_bytes(restarted) == TENSOR_BYTES
    for client in restarted, second:
        assert (await client.workers())[0]["labels"]["supports_rdma_pull"] == "true"
        assert await client.metric("herder_mm_tensor_fallbacks_total") == 0
        await client.until_metric("herder_rdma_slots_leased", 0)
    second.running.signal(signal.SIGTERM)
    assert second.running.wait() == 0


@pytest.mark.usefixtures("nixl_on_loopback")
@pytest.mark.parametrize(
    "change",
    [{"multimodal_tensor_transport": "INLINE"}, {"labels": {"supports_rdma_pull": "false"}}],
    ids=str,
)
async def test_an_operator_can_keep_a_worker_inline(rig, new_worker, change):
    worker = await new_worker(transport=PULLING)
    client = await rig.gateway(worker, mm_pixel_rdma=True, rdma_listen_ip="127.0.0.1", rdma_listen_port=0)
    assert await show(client, worker, 1) == "remote"

    reply = await client.send("PATCH", f"/workers/{(await client.workers())[0]['id']}", change)

    assert (reply.status, await show(client, worker, 2)) == (202, "inline")
    assert await pulled_bytes(client) == TENSOR_BYTES


async def test_a_worker_that_was_started_as_inline_is_never_pulled_from(rig, new_worker):
    worker = await new_worker(
        transport=TransportSettings(multimodal_tensor_transport="inline", mm_pixel_rdma=True)
    )
    client = await rig.gateway(worker, multimodal_tensor_transport="rdma", rdma_listen_ip="127.0.0.1")

    assert (await show(client, worker, 1), await pulled_bytes(client)) == ("inline", 0)
    assert "supports_rdma_pull" not in (await client.workers())[0]["labels"]


def segments(width):
    """Other tests share /dev/shm, so each gateway's picture has a size of its own."""
    found = []
    for path in SHM_FOLDER.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError):
            found += [path] * (path.stat().st_size == TENSOR_BYTES * width // SIDE)
    return found


async def test_a_restart_sweeps_the_files_of_the_killed_gateway_and_no_others(new_worker, launch):
    worker = await new_worker()
    killed, living = await launch(worker, *SHM), await launch(worker, *SHM)
    for client, width in [(killed, 416), (living, 352)] * 2:
        assert await show(client, worker, 0, width) == "shm"
    assert (len(segments(416)), len(segments(352))) == (1, 1)

    killed.running.signal(signal.SIGKILL)
    killed.running.wait()
    await launch(worker)

    assert (len(segments(416)), len(segments(352))) == (0, 1)
    living.running.signal(signal.SIGTERM)
    assert (living.running.wait(), segments(352)) == (0, [])
