"""`--multimodal-max-inflight-bytes`."""

import asyncio

import pytest

from herder.core.errors import HerderError
from herder.core.metrics import Metrics
from herder.peers.peers import Kinship, Peers
from herder.pipeline import media_budget
from herder.pipeline.media_budget import MediaBudget
from tests.media.checkpoints import write_qwen
from tests.media.samples import png
from tests.server.test_media import ask, part

HELD = "herder_media_inflight_bytes"
IMAGE = part(png(size=(256, 256)))
ONE_IMAGE = 300_000


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_qwen(tmp_path_factory.mktemp("qwen"))


@pytest.fixture
def serve(rig, qwen):
    async def serve(**settings):
        worker = await rig.worker(tokenizer=qwen, vision=True)
        return worker, await rig.gateway(worker, multimodal_max_inflight_bytes=ONE_IMAGE, **settings)

    return serve


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(media_budget, "WAIT_SECS", 60)


async def test_a_request_above_the_whole_budget_is_refused_before_it_is_all_decoded(serve):
    worker, client = await serve()
    reply = await ask(client, *(part(png((shade, 0, 0), (256, 256))) for shade in range(50)))
    assert (reply.status, reply.data["error"]["code"]) == (413, "multimodal_payload_too_large")
    assert await client.metric("herder_media_items_total") < 10
    assert (worker.calls, await client.metric(HELD)) == ([], 0)


async def test_a_full_budget_turns_media_away_and_serves_text(serve, monkeypatch):
    monkeypatch.setattr(media_budget, "WAIT_SECS", 0.01)
    worker, client = await serve()
    hold = worker.hold(times=1)
    first = asyncio.create_task(ask(client, IMAGE))
    await worker.called()
    assert 256 * 256 * 3 <= await client.metric(HELD) <= ONE_IMAGE

    reply = await ask(client, IMAGE)
    assert (reply.status, reply.data["error"]["code"]) == (429, "multimodal_inflight_budget")
    assert reply.headers["retry-after"] == "1"
    assert await client.metric("herder_media_refusals_total", cause="no_room") == 1
    assert (await ask(client, "only text")).status == 200
    hold.release()
    assert [(await first).status, (await ask(client, IMAGE)).status] == [200, 200]


@pytest.mark.parametrize("exit", ["answer", "choices", "retry", "failure", "refusal", "leaving", "deadline"])
async def test_the_bytes_come_back_once_however_a_request_ends(serve, exit):
    worker, client = await serve(**{"request_timeout_secs": 3} if exit == "deadline" else {})
    fields = {"choices": {"n": 3}, "refusal": {"beam_width": 2, "top_p": 0.5}}.get(exit, {})
    if exit in ("retry", "failure"):
        worker.fail(500, times=1 if exit == "retry" else None)
    if exit in ("leaving", "deadline"):
        worker.hold()
    if exit == "leaving":
        body = {"model": "sim", "messages": [{"role": "user", "content": [IMAGE]}]}
        _, writer = await client.open_raw("/v1/chat/completions", body)
        await worker.called()
        assert await client.metric(HELD) > 0
        writer.close()
    else:
        status = (await ask(client, IMAGE, **fields)).status
        assert status // 100 == {"failure": 5, "deadline": 5, "refusal": 4}.get(exit, 2)
    await client.until_metric(HELD, 0)


def budget_of(nbytes):
    return MediaBudget(nbytes, Peers(None, Kinship(), Metrics()), Metrics())


async def waiting_for(budget, *sizes):
    tasks = [asyncio.create_task(budget.take(size)) for size in sizes]
    await asyncio.sleep(0)
    return tasks


@pytest.mark.usefixtures("patient")
async def test_waiters_go_in_order_and_weigh_one_budget_at_most():
    budget = budget_of(100)
    await budget.take(60)
    large, small, surplus = await waiting_for(budget, 80, 20, 1)
    with pytest.raises(HerderError, match="as much media as it may"):
        await surplus
    assert (budget.held, small.done()) == (60, False)
    budget.release(60)
    await asyncio.gather(large, small)
    assert budget.held == 100


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("at_its_turn", [False, True])
async def test_a_waiter_that_leaves_holds_nothing_and_lets_the_next_in(at_its_turn):
    budget = budget_of(100)
    await budget.take(60)
    large, small = await waiting_for(budget, 80, 20)
    large.cancel()
    if at_its_turn:
        budget.release(60)
    await asyncio.wait([large, small], timeout=30)
    assert (large.cancelled(), small.result(), budget.held) == (True, None, 20 if at_its_turn else 80)
