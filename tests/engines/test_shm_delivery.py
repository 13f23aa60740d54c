import asyncio
import threading

import pytest

from herder.core.errors import WorkerError
from herder.engines.base import TensorOptions
from herder.settings.transport import TransportSettings
from herder.wire import shm
from herder.wire.shm import SHM_FOLDER
from tests.engines.media_rig import adapter_for, assert_received, item, path_of
from tests.server.rig import eventually


@pytest.fixture
def connect(rig):
    async def connect(mode="shm", worker=None, **settings):
        worker = await rig.worker(vision=True, **worker or {})
        return worker, await rig.stack.enter_async_context(adapter_for(worker.url, mode, **settings))

    return connect


async def until_nothing_is_left(folder):
    await eventually(lambda: not list(folder.iterdir()))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Shared memory of the test's own, as gateway and worker see it."""
    monkeypatch.setattr(shm.namespace_id, "__defaults__", (tmp_path,))
    monkeypatch.setattr(shm.take_segment, "__defaults__", (tmp_path,))
    return tmp_path


@pytest.mark.parametrize("mode", ["shm", "auto"])
async def test_a_tensor_goes_through_dev_shm(connect, mode):
    worker, adapter = await connect(mode)

    await adapter.send(picture := item())

    (call,) = worker.calls
    assert_received(call, picture)
    assert not (SHM_FOLDER / call.request.mm_inputs.pixel_values.shm.name).exists()
    assert adapter.count("smg_mm_tensor_bytes_total", "shm") == 64 * 1536 * 4
    assert (adapter.count("smg_mm_tensors_total", "inline"), adapter.fallbacks(), adapter.slots) == (
        2,
        0,
        None,
    )


async def test_a_repeated_tensor_is_linked_until_it_has_been_idle(connect, folder):
    worker, adapter = await connect(folder=folder, multimodal_shm_cache_secs=2)
    picture = item()

    await asyncio.gather(adapter.send(picture), adapter.send(picture))
    await asyncio.gather(*(adapter.send(picture) for _ in range(5)))

    assert picture.encoder_input.conversions == 2
    assert len({call.request.mm_inputs.pixel_values.shm.name for call in worker.calls}) == 7
    for call in worker.calls:
        assert_received(call, picture)
    await until_nothing_is_left(folder)


async def test_closing_removes_what_is_kept(rig, folder):
    worker = await rig.worker(vision=True)
    async with adapter_for(worker.url, "shm", folder, multimodal_shm_cache_secs=3600) as adapter:
        for _ in range(2):
            await adapter.send(item())
        assert list(folder.iterdir())

    assert not list(folder.iterdir())


@pytest.mark.parametrize(
    "worker",
    [
        {"shm_namespace_id": "another:1"},
        {"transport": TransportSettings(multimodal_tensor_transport="inline")},
    ],
)
async def test_a_worker_that_cannot_take_a_segment_gets_none(connect, worker):
    worker, adapter = await connect(worker=worker)

    await adapter.send(item())

    assert ([path_of(call) for call in worker.calls], adapter.fallbacks("shm_not_shared")) == (["inline"], 1)


async def test_the_workers_own_setting_wins(connect):
    worker, adapter = await connect("inline")

    for options in TensorOptions(mode="shm"), TensorOptions(mode="shm", shm_min_bytes=2**20), TensorOptions():
        adapter.engine.tensor_options = options
        await adapter.send(item())

    assert [path_of(call) for call in worker.calls] == ["shm", "inline", "inline"]


async def test_a_failed_write_falls_back_and_is_counted(connect, folder):
    worker, adapter = await connect(folder=folder)
    folder.rmdir()

    await adapter.send(picture := item())

    assert_received(worker.calls[0], picture)
    assert (path_of(worker.calls[0]), adapter.count("smg_mm_shm_write_failures_total")) == ("inline", 1)


async def test_a_worker_that_fails_to_read_gets_the_tensor_inline(connect, folder):
    (unseen := folder / "unseen").mkdir()
    worker, adapter = await connect(folder=unseen)

    for _ in range(2):
        await adapter.send(picture := item())

    assert [path_of(call) for call in worker.calls] == ["shm", "inline", "inline"]
    assert_received(worker.calls[1], picture)
    assert adapter.fallbacks("worker_could_not_read") == 2
    await until_nothing_is_left(unseen)


async def test_another_failure_is_not_tried_again(connect, folder):
    worker, adapter = await connect(folder=folder)
    worker.fail(500)

    with pytest.raises(WorkerError):
        await adapter.send(item())

    assert len(worker.calls) == 1
    await until_nothing_is_left(folder)


async def test_nothing_is_left_when_the_worker_is_gone(connect, folder):
    worker, adapter = await connect(folder=folder)
    await worker.stop()

    with pytest.raises(WorkerError):
        await adapter.send(item())

    await until_nothing_is_left(folder)


async def test_nothing_is_left_when_the_client_leaves_during_staging(connect, folder):
    worker, adapter = await connect(folder=folder)
    first, second = item(1), item(2, modality="video", place=1)
    go_on, convert = threading.Event(), second.encoder_input.tensor
    second.encoder_input.tensor = lambda dtype: go_on.wait(60) and convert(dtype)
    sending = asyncio.create_task(adapter.send(first, second))
    await eventually(lambda: list(folder.iterdir()))

    sending.cancel()
    await asyncio.wait([sending])
    go_on.set()

    await eventually(lambda: second.encoder_input.conversions)
    await until_nothing_is_left(folder)
    assert not worker.calls


async def test_nothing_is_left_when_a_conversion_fails(connect, folder):
    _, adapter = await connect(folder=folder)
    broken = item(2, modality="video", place=1)
    broken.encoder_input.tensor = lambda dtype: 1 / 0

    with pytest.raises(ZeroDivisionError):
        await adapter.send(item(1), broken)

    await until_nothing_is_left(folder)
