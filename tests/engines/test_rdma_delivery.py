"""Real NIXL reads, with both ends in this process. `tests/server/test_tensor_transport.py` has them apart."""

import asyncio

import pytest

from herder.engines.base import TensorOptions
from herder.settings.transport import TransportSettings
from herder.wire import nixl
from herder.wire.descriptor import Descriptor
from tests.engines.media_rig import LISTENING, adapter_for, assert_received, item, path_of
from tests.server.rig import eventually

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("nixl_on_loopback")]

PULLING = TransportSettings(multimodal_tensor_transport="rdma")


@pytest.fixture
def connect(rig):
    async def connect(mode="rdma", worker=None, **settings):
        worker = await rig.worker(vision=True, **{"transport": PULLING} | (worker or {}))
        adapter = adapter_for(worker.url, mode, **LISTENING | settings)
        return worker, await rig.stack.enter_async_context(adapter)

    return connect


@pytest.mark.parametrize(
    ("mode", "settings"), [("rdma", {}), ("auto", {}), (None, {"mm_pixel_rdma": True})], ids=str
)
async def test_encoder_inputs_are_pulled(connect, mode, settings):
    worker, adapter = await connect(mode, {"shm_namespace_id": "another:1"}, **settings)
    items = [item(1), item(2, (2000, 1536), "video", place=1), item(3, place=2)]
    assert (adapter.info.labels["supports_rdma_pull"], adapter.slots) == ("true", None)

    await adapter.send(*items)

    assert_received(worker.calls[0], *items)
    assert adapter.count("smg_mm_tensor_bytes_total", "remote") == (2000 + 2 * 64) * 1536 * 4
    assert (len(worker.calls), adapter.slots, adapter.fallbacks()) == (1, 0, 0)


async def test_the_notification_frees_the_slot_before_the_worker_answers(connect):
    worker, adapter = await connect()
    worker.hold(head=True)

    sending = asyncio.create_task(adapter.send(item()))
    await eventually(lambda: worker.calls and worker.calls[0].media and adapter.slots == 0)

    assert not sending.done()
    worker.release()
    await sending


async def test_more_tensors_than_slots_all_arrive(connect):
    worker, adapter = await connect(rdma_pool_slots=2)
    items = [item(seed) for seed in range(24)]

    await asyncio.gather(*map(adapter.send, items))

    calls = {call.media[0].hash: call for call in worker.calls}
    for each in items:
        assert_received(calls[each.hash], each)
    pulled = adapter.count("smg_mm_tensors_total", "remote")
    assert (pulled >= 2, pulled + adapter.fallbacks("no_free_slot"), adapter.slots) == (True, 24, 0)


async def test_a_slot_that_expired_is_not_believed(connect, monkeypatch):
    worker, adapter = await connect(rdma_landing_wait_s=0, rdma_read_timeout_s=0.01, rdma_slot_ttl_s=0.02)
    receive = worker._front._service.receiver.receive

    async def receive_late(request):
        await eventually(lambda: not adapter.slots)
        return await receive(request)

    monkeypatch.setattr(worker._front._service.receiver, "receive", receive_late)

    await adapter.send(picture := item())

    assert [(path_of(call), call.outcome) for call in worker.calls[:1]] == [("remote", "failed")]
    assert_received(worker.calls[1], picture)


async def test_no_slot_is_left_when_the_client_leaves(connect, monkeypatch):
    worker, adapter = await connect()
    monkeypatch.setattr(worker._front._service.receiver, "receive", lambda _: asyncio.sleep(3600))
    sending = asyncio.create_task(adapter.send(item()))
    await eventually(lambda: worker.calls and adapter.slots == 1)

    sending.cancel()

    await asyncio.wait([sending])
    assert adapter.slots == 0


async def test_a_worker_that_cannot_pull_causes_no_arena(connect):
    worker, adapter = await connect(worker={"transport": TransportSettings()})

    await adapter.send(item())

    assert "supports_rdma_pull" not in adapter.info.labels
    assert (path_of(worker.calls[0]), adapter.fallbacks("worker_cannot_pull"), adapter.slots) == (
        "inline",
        1,
        None,
    )


async def test_a_puller_that_did_not_start_is_not_advertised(connect, monkeypatch):
    monkeypatch.setattr(nixl, "PACKAGES", ())

    _, adapter = await connect()

    assert "supports_rdma_pull" not in adapter.info.labels


async def test_a_gateway_without_nixl_sends_inline(connect, monkeypatch):
    worker, adapter = await connect()
    monkeypatch.setattr(nixl, "PACKAGES", ())

    await adapter.send(item())

    assert (path_of(worker.calls[0]), adapter.fallbacks("rdma_unavailable")) == ("inline", 1)


async def test_a_false_claim_by_the_operator_loses_no_request(connect):
    worker, adapter = await connect(worker={"transport": TransportSettings()})
    adapter.engine.tensor_options = TensorOptions(pulls=True)

    await adapter.send(picture := item())

    assert ([path_of(call) for call in worker.calls], adapter.slots) == (["remote", "inline"], 0)
    assert_received(worker.calls[1], picture)
    descriptor = Descriptor.decode(worker.calls[0].request.mm_inputs.pixel_values.remote.descriptor)
    assert descriptor.host == "127.0.0.1"
