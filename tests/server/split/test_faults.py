"""A fault at each step of each leg."""

import asyncio
from itertools import product

import pytest

from tests.media.samples import BLUE, RED, png
from tests.server.rig import events_of, eventually, streamed_text
from tests.server.split.apis import APIS
from tests.server.split.fleets import open_fleet

pytestmark = pytest.mark.slow

CHAT = APIS["chat"]
PAIRS = ["vllm-grpc", "vllm-http", "vllm-zmq+vllm-grpc", "vllm-grpc+vllm-zmq", "sglang-grpc", "sglang-http"]
FLEETS = [*((names, "pd") for names in PAIRS), ("tokenspeed-grpc", "epd")]
STEPS = {"encode": (None, 0, 1), "prefill": (None, 0, 1), "decode": (None, 0, 3)}
"""Before the head; before the first token or the handover; after it."""
FORGIVING = {"disable_circuit_breaker": True, "retry_initial_backoff_ms": 1}


def faults(fleet):
    for role, (worker, *_) in fleet.roles.items():
        # A ZMQ engine has one connection for all, whose loss its own tests cover.
        kinds = ("fail",) if worker.protocol == "zmq" else ("fail", "die")
        yield from product([role], STEPS[role], kinds)


def inject(worker, step, kind, times):
    worker.reset()
    if kind == "fail":
        worker.fail(500, after=step, times=times)
    else:
        worker.die_after(step, times=times)


def request(text, topology, stream):
    return {"model": "sim", "stream": stream} | CHAT.body(text, png(BLUE) if topology == "epd" else None)


async def cleared(fleet):
    await fleet.settled(expiring=True)
    await fleet.client.until_statuses(*["ready"] * len(fleet.workers))
    for worker in fleet.workers:
        worker.reset()


@pytest.mark.parametrize(("names", "topology"), FLEETS)
async def test_one_fault_is_retried_and_leaves_nothing(rig, seeing, names, topology):
    fleet = await open_fleet(rig, names, topology, options=seeing, **FORGIVING)
    image = png(BLUE) if topology == "epd" else None
    expected = (await CHAT.ask(fleet.client, "hello", False, image)).text

    for role, step, kind in faults(fleet):
        inject(fleet[role], step, kind, times=1)

        answer = await CHAT.ask(fleet.client, "hello", False, image)

        assert getattr(answer, "text", answer) == expected, (role, step, kind)
        assert fleet[role].calls[0].outcome == "failed", (role, step, kind)
        await cleared(fleet)


@pytest.mark.parametrize(("names", "topology"), FLEETS)
async def test_a_lasting_fault_names_its_leg_and_leaves_nothing(rig, seeing, names, topology):
    fleet = await open_fleet(rig, names, topology, options=seeing, disable_retries=True, **FORGIVING)
    client = fleet.client

    for role, step, kind in faults(fleet):
        worker = fleet[role]
        labels = {"worker_type": role, "connection_mode": worker.protocol}
        before = await client.metric("smg_worker_errors_total", **labels)
        inject(worker, step, kind, times=None)

        reply = await client.post(CHAT.path, request("hello", topology, stream=True))

        error = reply.data or next(event for event in events_of(reply.raw) if "error" in event)
        assert f"The {role} leg ({worker.protocol}) failed" in error["error"]["message"], (role, step, kind)
        assert '"finish_reason":"' not in reply.raw
        assert await client.metric("smg_worker_errors_total", **labels) == before + 1
        await cleared(fleet)
    assert await client.metric("smg_worker_errors_total") == len(list(faults(fleet)))


@pytest.mark.parametrize(("names", "topology"), FLEETS)
async def test_a_client_that_leaves_at_any_step_leaves_nothing(rig, seeing, names, topology):
    fleet = await open_fleet(rig, names, topology, options=seeing)

    for role, step in [(each, at) for each in fleet.roles for at in STEPS[each]]:
        fleet[role].hold(step or 0, head=step is None)
        _, writer = await fleet.client.open_raw(CHAT.path, request("hello", topology, stream=True))
        call = await fleet[role].called(sent=step if step and role == "decode" else 0)

        writer.close()

        await cleared(fleet)
        assert call.aborted, (role, step)
    assert await fleet.client.metric("smg_worker_errors_total") == 0


@pytest.mark.parametrize("names", ["sglang-grpc", "sglang-http", "tokenspeed-grpc"])
async def test_prefill_s_refusal_cancels_the_decode_that_waits(rig, names):  # Field case 31
    fleet = await open_fleet(rig, names)
    hold = fleet["prefill"].hold(head=True)
    fleet["prefill"].fail(400, "The prompt is unfit")

    asking = asyncio.create_task(fleet.client.chat())
    waiting = await fleet["decode"].called()
    hold.release()
    reply = await asking

    assert (reply.status, "The prompt is unfit" in reply.raw) == (400, True)
    await fleet.settled()
    assert (waiting.aborted, len(fleet["prefill"].calls)) == (True, 1)


@pytest.mark.parametrize("names", ["sglang-grpc", "sglang-http", "tokenspeed-grpc"])
async def test_a_dead_decode_frees_prefill_and_the_retry_has_a_new_room(rig, names):  # Field case 31
    fleet = await open_fleet(rig, names, each=2, policy="round_robin")
    for worker in fleet.roles["decode"]:
        worker.hold(head=True)

    asking = asyncio.create_task(fleet.client.chat(stream=True, max_tokens=4))
    await eventually(lambda: fleet.calls("prefill") and fleet.calls("decode"))
    (first,) = fleet.calls("prefill")
    dying, spare = sorted(fleet.roles["decode"], key=lambda worker: not worker.calls)
    spare.release()
    await dying.stop()
    reply = await asking

    assert streamed_text(events_of(reply.raw)) == spare.expected(first.prompt_ids, 4)
    await fleet.settled()
    assert first.aborted
    assert len({call.room.number for call in fleet.calls("prefill")}) == 2
    assert [len(worker.calls) for worker in fleet.roles["prefill"]] == [1, 1]


@pytest.mark.parametrize("names", PAIRS)
async def test_a_prefill_that_gives_up_is_a_failed_leg(rig, names):
    fleet = await open_fleet(rig, names, disable_retries=True)
    fleet["prefill"].say([], "abort")
    fleet["decode"].hold(0)

    async with asyncio.timeout(20):
        reply = await fleet.client.chat()

    assert f"The prefill leg ({fleet['prefill'].protocol}) failed" in reply.data["error"]["message"]
    await fleet.settled(expiring=True)


async def test_a_stream_moves_to_a_new_pair_when_decode_dies(rig):
    fleet = await open_fleet(rig, "vllm-grpc", each=2)
    for worker in fleet.roles["decode"]:
        worker.hold(after=3)

    asking = asyncio.create_task(fleet.client.chat(stream=True, max_tokens=8))
    await eventually(lambda: any(len(call.sent) == 3 for call in fleet.calls("decode")))
    dying, spare = sorted(fleet.roles["decode"], key=lambda worker: not worker.calls)
    spare.release()
    await dying.stop()
    reply = await asking

    assert streamed_text(events_of(reply.raw)) == spare.expected(dying.calls[0].prompt_ids, 8)
    assert (fleet.fabric.moved, fleet.fabric.recomputed) == (2, 0)
    await fleet.settled()


async def test_another_encoder_takes_over_from_one_that_fails(rig, seeing):
    fleet = await open_fleet(rig, "tokenspeed-grpc", "epd", each=2, options=seeing)
    expected = await CHAT.ask(fleet.client, "hello", False, png(RED))
    home, other = sorted(fleet.roles["encode"], key=lambda worker: not worker.calls)
    home.fail(500, times=None)

    answer = await CHAT.ask(fleet.client, "hello", False, png(RED))

    assert (answer.text, len(home.calls), len(other.calls)) == (expected.text, 2, 1)
    await fleet.settled()


async def test_a_deadline_blames_the_leg_that_was_awaited(rig):
    fleet = await open_fleet(rig, "vllm-zmq+vllm-grpc", request_timeout_secs=2)

    async def ready():
        return (await fleet.client.get("/readiness")).status == 200

    await eventually(ready)  # Or the wait for the tokenizer would use up the request's time.
    fleet["prefill"].hold()

    reply = await fleet.client.chat()

    await fleet.settled()
    errors = await fleet.client.metric("smg_router_request_errors_total", connection_mode="zmq")
    assert (reply.status, errors, fleet["decode"].calls) == (504, 1, [])
