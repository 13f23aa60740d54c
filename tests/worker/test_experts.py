"""A mixture of experts on two ranks, as `herder worker` runs it."""

import asyncio
import os
import shutil
import signal
import sys
from contextlib import asynccontextmanager

import grpc
import pytest
from smg_grpc_proto.generated import common_pb2 as common
from smg_grpc_proto.generated import vllm_engine_pb2 as pb
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

from herder.core.errors import SetupError
from herder.settings.worker import WorkerSettings
from herder.worker.checkpoint import Checkpoint
from herder.worker.experts import ranks as supervision
from herder.worker.serve import run
from tests.cli import commands
from tests.worker.client import failure, request, until
from tests.worker.client import start as start_here
from tests.worker.models import MIXTURE, Reference, editing_weights, random_prompt, write_model

pytestmark = pytest.mark.slow

TOKENS = 40
ATTEMPTS = 20
SCRIPTED_RANK = """
import json, os, signal, sys
def report(kind, text):
    os.write(1, json.dumps({"kind": kind, "text": text}).encode() + b"\\n")
signal.signal(signal.SIGUSR1, lambda *_: report("failed", "A step failed"))
report("ready", str(os.getpid()))
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("mixture"), "qwen3_moe", norm_topk_prob=True, **MIXTURE)


@pytest.fixture(scope="module")
def reference(mixture):
    return Reference(mixture)


@asynccontextmanager
async def two_ranks(start, folder, *flags):
    worker = start("worker", folder, "--port", 0, "--threads", 1, "--expert-parallel-size", 2, *flags)
    address = worker.expect(r"ready at grpc://(\S+)")[1]
    async with grpc.aio.insecure_channel(address) as channel:
        yield worker, f"grpc://{address}", VllmEngineStub(channel)


def pinned(stub, rank, prompt, **options):
    message = request(prompt, **options)
    message.data_parallel_rank = rank
    return stub.Generate(message, timeout=200)


async def long_call(stub, rank, **options):
    call = pinned(stub, rank, "a", stream=True, ignore_eos=True, **{"n": 200, "max_tokens": 500} | options)
    assert (await call.read()).chunk.token_ids
    return call


async def last_reply(call):
    last = None
    while (reply := await call.read()) is not grpc.aio.EOF:
        last = reply
    return last


async def healthy(stub):
    """A worker that is ending says so, until its port closes."""
    try:
        return (await stub.HealthCheck(pb.HealthCheckRequest(), timeout=200)).healthy
    except grpc.aio.AioRpcError as error:
        assert error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)  # noqa: PT017
        return False


async def check_batches(gateway, expected):
    """Whether requests meet in a step is up to the machine, so each mix is sent until they have."""

    async def generate(prompt):
        body = {"input_ids": prompt, "sampling_params": {"temperature": 0, "max_new_tokens": TOKENS}}
        reply = await gateway.post("/generate", body)
        assert reply.status == 200, reply.raw
        assert reply.data["output_ids"] == expected[len(prompt)]

    async def counters():
        return (await gateway.get("/get_server_info")).data["counters"]

    for kind, lengths in {"empty": [300], "even": [8, 8], "uneven": [1, 37, 300]}.items():
        before = (await counters())[f"{kind}_steps"]
        for _ in range(ATTEMPTS):
            await asyncio.gather(*(generate(random_prompt(length)) for length in lengths))
            if (await counters())[f"{kind}_steps"] > before + TOKENS // 2:
                break
        else:
            pytest.fail(f"There were no {kind} batches")
    return await counters()


async def check_one_port_speaks_for_both(stub, expected):
    server = await stub.GetServerInfo(pb.GetServerInfoRequest())
    assert server.data_parallel_size == 2
    assert "the ranks are 0 to 1" in (await failure(pinned(stub, 2, "a").read())).details()
    assert (await failure(pinned(stub, 1, "a", top_p=7).read())).code() == grpc.StatusCode.INVALID_ARGUMENT

    assert (await stub.FlushCache(common.FlushCacheRequest(timeout_s=60))).success
    events = stub.SubscribeKvEvents(common.SubscribeKvEventsRequest(), timeout=200)
    replies = [
        await last_reply(pinned(stub, rank, random_prompt(37), max_tokens=TOKENS)) for rank in (1, 1, 0)
    ]
    assert [reply.complete.cached_tokens for reply in replies] == [0, 32, 0]
    assert [reply.complete.output_ids for reply in replies] == [expected[37]] * 3
    storing = set()
    while storing != {0, 1}:
        batch = await events.read()
        storing |= {batch.dp_rank for event in batch.events if event.HasField("stored")}
    events.cancel()

    call = await long_call(stub, 1, request_id="long")
    loads = (await stub.GetLoads(pb.GetLoadsRequest())).loads
    assert [(load.dp_rank, load.num_running_reqs > 0) for load in loads] == [(0, False), (1, True)]
    assert not (await stub.FlushCache(common.FlushCacheRequest())).success
    await stub.Abort(pb.AbortRequest(request_ids=["long"]))
    assert (await last_reply(call)).complete.finish_reason == "abort"
    (await long_call(stub, 1)).cancel()
    assert (await stub.FlushCache(common.FlushCacheRequest(timeout_s=60))).success


async def check_a_dead_rank_ends_it(worker, stub):
    ranks = sorted(worker.process.children(), key=lambda process: (process.create_time(), process.pid))
    call = await long_call(stub, 0)
    assert await healthy(stub)
    ranks[1].kill()
    assert (await failure(last_reply(call))).code() == grpc.StatusCode.UNAVAILABLE
    assert not await healthy(stub)
    assert worker.wait() == 1
    assert "Rank 1 ended with signal 9" in worker.output
    assert not any(map(commands.alive, ranks))


async def check_ctrl_c_lets_requests_finish(worker, stub):
    ranks = worker.process.children()
    call = await long_call(stub, 1, n=1, max_tokens=200)
    worker.signal(signal.SIGINT)
    assert (await last_reply(call)).complete.finish_reason == "length"
    assert worker.wait() == 0
    assert "Traceback" not in worker.output
    assert not any(map(commands.alive, ranks))


@pytest.mark.parametrize(
    ("strategy", "check_the_end"),
    [("allgather", check_a_dead_rank_ends_it), ("alltoall", check_ctrl_c_lets_requests_finish)],
)
async def test_two_ranks_give_the_tokens_of_one(start, rig, mixture, reference, strategy, check_the_end):
    async with start_here(mixture) as alone:
        expected = {
            each: await alone.tokens(random_prompt(each), max_tokens=TOKENS) for each in (1, 8, 37, 300)
        }
        assert alone.served.model_counters() == {"experts_held": 8}
    assert expected == {length: reference.greedy(random_prompt(length), TOKENS) for length in expected}

    flags = "--moe-strategy", strategy, "--shutdown-timeout", 200
    async with two_ranks(start, mixture, *flags) as (worker, url, stub):
        counters = await check_batches(await rig.gateway(url), expected)
        assert (counters["rank_0_experts_held"], counters["rank_1_experts_held"]) == (4, 4)
        await check_one_port_speaks_for_both(stub, expected)
        await check_the_end(worker, stub)


@pytest.mark.parametrize(
    ("other_dies", "patience", "blamed"),
    [(True, 60, "Rank 1 ended with signal 9"), (False, 0, "A step failed")],
)
async def test_a_failed_step_is_blamed_unless_a_rank_has_died(
    tiny, monkeypatch, other_dies, patience, blamed
):
    monkeypatch.setattr(supervision, "COMMAND", (sys.executable, "-c", SCRIPTED_RANK))
    monkeypatch.setattr(supervision, "BLAME_SECS", patience)
    checkpoint, settings = Checkpoint("tiny", tiny, False), WorkerSettings(expert_parallel_size=2)

    async def fail():
        async with supervision.Ranks.running(checkpoint, settings) as ranks:
            failing, other = map(int, ranks.addresses)
            os.kill(failing, signal.SIGUSR1)
            await until(lambda: ranks.failure)
            if other_dies:
                os.kill(other, signal.SIGKILL)
            await ranks.closed.wait()

    with pytest.raises(SetupError, match=blamed):
        await fail()


def test_a_weight_that_one_rank_lacks_ends_the_start(mixture, tmp_path):
    folder = shutil.copytree(mixture, tmp_path / "model")
    lacking = "model.layers.1.mlp.experts.7.up_proj.weight"
    with editing_weights(folder) as weights:
        del weights[lacking]
    with pytest.raises(SetupError, match=f"lacks the weight {lacking}"):
        run(str(folder), WorkerSettings(port=0, threads=1, expert_parallel_size=2), pytest.fail)


def test_impossible_topologies_are_refused(mixture, tiny):
    from transformers import AutoConfig

    from herder.worker.model.support import count_experts

    with pytest.raises(SetupError, match="3 does not divide the model's 8 experts"):
        count_experts(AutoConfig.from_pretrained(mixture), 3)
    with pytest.raises(SetupError, match="needs experts, and LlamaForCausalLM has none"):
        count_experts(AutoConfig.from_pretrained(tiny), 2)
    with pytest.raises(SetupError, match="--role prefill is not supported with --expert-parallel-size"):
        run(str(mixture), WorkerSettings(port=0, role="prefill", expert_parallel_size=2), pytest.fail)
    status, _, errors = commands.run("worker", mixture, "--moe-strategy", "broadcast")
    assert status != 0
    assert "alltoall" in errors
