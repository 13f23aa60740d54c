"""Real SMG in front of each simulated engine, as a check of the simulator."""

import asyncio
from contextlib import ExitStack

import pytest

from herder.sim.fabric import Fabric
from tests.interop import peers
from tests.media.checkpoints import write_qwen
from tests.media.samples import BLUE, png
from tests.server.rig import HELLO, events_of, eventually, streamed_text
from tests.server.split.apis import APIS
from tests.server.split.fleets import ENGINES

pytestmark = pytest.mark.interop


async def smg_before(rig, tmp_path, *flags):
    """It starts in a thread, since the workers answer it from this loop."""
    stack = rig.stack.enter_context(ExitStack())
    client = await rig.client(await asyncio.to_thread(stack.enter_context, peers.smg(tmp_path, *flags)))

    async def model():
        return ((await client.get("/v1/models")).data or {}).get("data")

    return client, (await eventually(model))[0]["id"]


async def check_chat(client, model, worker):
    whole = await client.chat(model=model, max_tokens=6)
    streamed = await client.chat(model=model, max_tokens=6, stream=True)

    assert whole.status == 200, whole.raw
    expected = worker.expected(HELLO, 6).strip()
    assert whole.data["choices"][0]["message"]["content"].strip() == expected
    assert streamed_text(events_of(streamed.raw)).strip() == expected
    assert whole.data["usage"]["completion_tokens"] == 6


# SMG does not know the ZMQ layout that vLLM has had since 0.34.
@pytest.mark.parametrize("name", sorted(ENGINES.keys() - {"mooncake-grpc", "vllm-0.35-zmq"}))
async def test_one_worker(rig, tmp_path, name):
    worker = await rig.worker(**ENGINES[name])
    flags = ["--backend", worker.spec.runtime] if worker.protocol == "zmq" else []

    client, model = await smg_before(
        rig, tmp_path, "--worker-urls", worker.url, "--model-path", worker.tokenizer.folder, *flags
    )

    await check_chat(client, model, worker)


@pytest.mark.parametrize(
    "name", ["vllm-grpc", "mooncake-grpc", "sglang-grpc", "sglang-http", "tokenspeed-grpc"]
)
async def test_prefill_and_decode(rig, tmp_path, name):
    fabric = Fabric()
    prefill, decode = [
        await rig.worker(**ENGINES[name], role=role, fabric=fabric) for role in ("prefill", "decode")
    ]
    roles = "--prefill", prefill.url, "8998", "--decode", decode.url

    client, model = await smg_before(
        rig, tmp_path, "--pd-disaggregation", *roles, "--model-path", prefill.tokenizer.folder
    )

    await check_chat(client, model, decode)
    assert (fabric.moved, fabric.recomputed, fabric.mismatched) == (2, 0, 0)


async def test_encode_prefill_and_decode(rig, tmp_path):
    options = {"fabric": Fabric(), "tokenizer": write_qwen(tmp_path / "qwen3-vl"), "vision": True}
    workers = {
        role: await rig.worker(**ENGINES["tokenspeed-grpc"], role=role, **options)
        for role in ("encode", "prefill", "decode")
    }
    roles = [word for role, worker in workers.items() for word in (f"--{role}", worker.url)]
    client, model = await smg_before(
        rig, tmp_path, "--epd-disaggregation", *roles, "--model-path", options["tokenizer"]
    )

    answer = await APIS["chat"].ask(client, "What is this?", False, png(BLUE, (64, 64)), model=model)

    assert getattr(answer, "output_tokens", answer) == 16
    assert (options["fabric"].moved, options["fabric"].moved_embeddings) == (1, 1)
