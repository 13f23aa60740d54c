"""The fleet's reports count every transport."""

from tests.server.split.fleets import ENGINES, open_fleet, register


async def mixed(rig, *names):
    client = await rig.gateway()
    for name in names:
        await register(client, await rig.worker(**ENGINES[name]), "regular")
    await client.until_statuses(*["ready"] * len(names))
    return client


def totals(report):
    outcomes = [report[f"workers_{outcome}"] for outcome in ("flushed", "skipped", "failed")]
    modes = [report[f"total_{mode}_workers"] for mode in ("http", "grpc", "zmq")]
    assert sum(outcomes) == sum(modes) == report["total_workers"]
    return outcomes, modes


async def test_a_fleet_in_which_no_worker_can_flush(rig):
    client = await mixed(rig, "tokenspeed-zmq", "trtllm-grpc", "mlx-grpc")

    reply = await client.post("/flush_cache")

    assert (reply.status, reply.data["status"], len(reply.data["skipped"])) == (200, "success", 3)
    assert totals(reply.data) == ([0, 3, 0], [0, 2, 1])


async def test_a_fleet_in_which_some_can(rig):
    client = await mixed(rig, "vllm-zmq", "tokenspeed-zmq", "sglang-grpc", "sglang-http")

    assert totals((await client.post("/flush_cache")).data) == ([3, 1, 0], [1, 1, 2])


async def test_each_leg_of_a_mixed_pair_has_its_own_transport(rig):
    client = (await open_fleet(rig, "vllm-zmq+vllm-grpc")).client

    await client.chat()

    listed = [(worker["worker_type"], worker["connection_mode"]) for worker in await client.workers()]
    assert listed == [("prefill", "zmq"), ("decode", "grpc")]
    for role, mode in listed:
        for name in "smg_worker_selection_total", "smg_worker_pool_size":
            assert await client.metric(name, worker_type=role, connection_mode=mode) == 1
            assert await client.metric(name, worker_type=role) == 1
