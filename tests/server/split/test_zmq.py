"""What a direct ZMQ connection asks of the gateway."""

import asyncio
import socket
import tempfile
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from herder.engines.zmq import peer
from herder.sim.zmq.front import free_ipc_path
from herder.wire import zmq_addresses
from herder.wire.zmq_addresses import handshake_port
from herder.wire.zmq_arrays import pack, unpack
from tests.server.rig import events_of, eventually, streamed_text
from tests.server.split.fleets import open_fleet, register

COMPLETIONS = "/v1/completions"
BOTH = pytest.mark.parametrize("name", ["vllm-zmq", "tokenspeed-zmq"])


@pytest.fixture
def folder():
    """Short enough for a socket's path."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


async def problem_of(rig, url, **settings):
    client = await rig.gateway(url, wait=False, **settings)

    async def problem():
        return (await client.workers())[0].get("last_error")

    return await eventually(problem)


def test_the_handshake_port_is_smg_s():
    assert handshake_port("/run/gw/engine-0") == 28288


async def test_simulated_engines_never_share_a_handshake_port(rig, monkeypatch):
    monkeypatch.setattr(zmq_addresses, "PORTS", 20)

    fleet = await open_fleet(rig, "tokenspeed-zmq", "single", each=12)

    assert len({handshake_port(worker.url.removeprefix("ipc://")) for worker in fleet.workers}) == 12


@BOTH
async def test_a_dead_engine_is_noticed_unasked_and_its_restart_accepted(rig, name):
    never = {"load_monitor_interval": 3600, "health_check_interval_secs": 3600}
    fleet = await open_fleet(rig, name, "single", **never)

    await fleet["regular"].stop()
    await fleet.client.until_statuses("not_ready")
    assert (await fleet.client.chat()).status == 503
    await fleet["regular"].start()

    await fleet.client.until_statuses("ready")
    assert (await fleet.client.chat()).status == 200


@BOTH
async def test_a_stream_outlives_its_engine(rig, name):
    fleet = await open_fleet(rig, name, "single", each=2, worker_stall_secs=3600)
    for worker in fleet.workers:
        worker.hold(after=3)
    body = {"prompt": "one", "max_tokens": 8, "stream": True}
    asking = asyncio.create_task(fleet.client.post(COMPLETIONS, body))
    await eventually(lambda: any(len(call.sent) == 3 for call in fleet.calls("regular")))
    dying, spare = sorted(fleet.workers, key=lambda worker: not worker.calls)
    spare.release()

    await dying.stop()

    assert streamed_text(events_of((await asking).raw)) == spare.expected("one", 8)


async def test_the_layout_follows_the_version_after_a_restart(rig, folder):
    options = {"ipc_path": free_ipc_path(folder, rig.stack)}
    fleet = await open_fleet(rig, "vllm-zmq", "single", options=options)
    await fleet.client.chat()
    await fleet["regular"].stop()
    await fleet.client.until_statuses("not_ready")

    newer = await rig.worker("zmq", version="0.34.0", **options)
    await fleet.client.until_statuses("ready")

    assert (await fleet.client.chat()).status == 200
    layouts = [each.calls[0].request.prompt_token_ids[0] for each in (fleet["regular"], newer)]
    assert (type(layouts[0]), layouts[1]) == (int, "<i4")


async def test_what_would_stop_the_engine_never_reaches_it(rig):
    fleet = await open_fleet(rig, "vllm-zmq", "single", options={"context_length": 64})
    unfit = [
        {"sampling_params": {"temperature": 3}},
        {"sampling_params": {"logit_bias": {"99999": 1}}},
        {"sampling_params": {"stop_token_ids": [2**40]}},
        {"sampling_params": {"min_new_tokens": 64, "max_new_tokens": 64}},
        {"sampling_params": {"json_schema": '{"properties": {"a": {"multipleOf": 3}}}'}},
        {"input_ids": [99_999]},
        {"input_ids": [5] * 64},
        {"input_ids": []},
    ]

    replies = [await fleet.client.post("/generate", {"input_ids": [5]} | each) for each in unfit]

    assert ([reply.status for reply in replies], fleet["regular"].calls) == ([400] * len(unfit), [])
    extreme = {"top_p": 1e-30, "top_k": 2**31 - 1, "sampling_seed": -(2**63), "max_new_tokens": 2**31 - 1}
    assert (
        await fleet.client.post("/generate", {"input_ids": [5], "sampling_params": extreme})
    ).status == 200


def nested(levels):
    return {"type": "array", "items": nested(levels - 1)} if levels > 1 else {"type": "string"}


async def test_a_constraint_that_vllm_s_server_would_refuse_never_reaches_its_engine(rig):
    fleet = await open_fleet(rig, "vllm-zmq", "single")
    unfit = [
        ({"json_schema": nested(65)}, "nested more than 64 levels"),
        ({"json_schema": {"type": ["string", "null"], "format": "binary"}}, "the format 'binary'"),
        ({"json_schema": {"propertyNames": {}, "unevaluatedProperties": False}}, "unevaluatedProperties"),
        ({"regex": "a\0b"}, "NUL"),
        ({"ebnf": " \n"}, "empty grammar"),
    ]

    for params, named in unfit:
        reply = await fleet.client.post("/generate", {"input_ids": [5], "sampling_params": params})
        assert (reply.status, named in reply.raw, fleet["regular"].calls) == (400, True, []), named

    deepest = {"json_schema": nested(64), "max_new_tokens": 1}
    assert (
        await fleet.client.post("/generate", {"input_ids": [5], "sampling_params": deepest})
    ).status == 200


async def test_one_rank_s_death_leaves_the_others(rig):
    worker = await rig.worker("zmq", ranks=2)
    client = await rig.gateway(dp_aware=True, zmq_engine_count=2)
    await register(client, worker, "regular")
    await client.until_statuses("ready", "ready")
    worker.die_after(1)

    assert (await client.chat(max_tokens=4)).status == 200

    dead = worker.calls[0].rank
    await client.until_statuses(*["not_ready" if rank == dead else "ready" for rank in range(2)])


async def test_loads_come_with_the_outputs(rig):
    fleet = await open_fleet(rig, "vllm-zmq", "single", load_monitor_interval=0.01)
    hold = fleet["regular"].hold(after=1)
    asking = asyncio.create_task(fleet.client.chat())

    await fleet.client.until_metric("smg_engine_running_requests", 1)
    hold.release()
    await asking

    await fleet.client.until_metric("smg_engine_running_requests", 0)


async def test_a_client_that_reads_nothing_loses_only_its_own_stream(rig, monkeypatch):
    monkeypatch.setattr(peer, "MAX_UNREAD_TOKENS", 50)
    fleet = await open_fleet(rig, "vllm-zmq", "single", options={"context_length": 2**18})
    narrow = socket.socket()
    narrow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    narrow.connect(("127.0.0.1", int(fleet.client.url.rpartition(":")[2])))
    body = {"prompt": "one", "max_tokens": 100_000, "stream": True, "logprobs": 20}

    _, writer = await fleet.client.open_raw(COMPLETIONS, body, narrow)
    call = await fleet["regular"].called()

    await eventually(lambda: call.aborted)
    assert (await fleet.client.chat()).status == 200
    writer.close()


async def test_a_removed_worker_frees_its_sockets(rig, folder):
    options = {"ipc_path": free_ipc_path(folder / "new", rig.stack)}
    fleet = await open_fleet(rig, "vllm-zmq", "single", options=options)
    assert (folder / "new").stat().st_mode & 0o777 == 0o700

    await fleet.client.send("DELETE", f"/workers/{(await fleet.client.workers())[0]['id']}")

    await eventually(lambda: not list((folder / "new").iterdir()))


async def test_what_keeps_a_link_from_opening_is_named(rig, folder):
    model = {"model_path": "sim", "tokenizer_path": str((await rig.worker()).tokenizer.folder)}
    (folder / "file-in.sock").write_text("mine")
    (folder / "link").symlink_to(folder)

    assert "--model-path" in await problem_of(rig, f"ipc://{folder}/engine")
    assert "is in the way" in await problem_of(rig, f"ipc://{folder}/file", **model)
    assert "is a link" in await problem_of(rig, f"ipc://{folder}/link/engine", **model)
    taken = free_ipc_path(folder, rig.stack)
    with socket.create_server(("127.0.0.1", handshake_port(taken))):
        assert "zmq_handshake_address" in await problem_of(rig, f"ipc://{taken}", **model)
    assert (folder / "file-in.sock").read_text() == "mine"


@given(st.lists(st.integers(0, 2**31 - 1), max_size=200))
def test_an_array_survives_inline_or_in_a_frame(values):
    frames = []
    packed = pack("<i4", [len(values)], b"".join(each.to_bytes(4, "little") for each in values), frames)

    assert unpack(msgspec.msgpack.decode(msgspec.msgpack.encode(packed)), [b"", *frames]).tolist() == values


@pytest.mark.parametrize("data", [msgspec.msgpack.Ext(1, b"\0" * 4), 0, 2, None])
def test_a_pickle_or_a_missing_frame_is_refused(data):
    with pytest.raises(ValueError, match="array"):
        unpack(["<i4", [1], data], [b"\0" * 4, b"\0" * 4])
