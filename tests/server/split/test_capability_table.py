"""The table in docs/engines.md comes from what the adapters report. HERDER_RECORD=1 rewrites it."""

import os
import re
from pathlib import Path

import pytest

from herder.core.media import MediaSupport
from tests.server.split.fleets import ENGINES, register
from tests.worker.client import start
from tests.worker.vision_models import write_qwen3_vl

PAGE = Path(__file__).parents[3] / "docs" / "engines.md"
TABLE = re.compile(r"(?<=<!-- generated -->\n).*?(?=<!-- end -->)", re.DOTALL)
REAL, SIMULATED = "The real engine", "A simulator"
ROWS = {
    "built-in": ("Built-in", "gRPC", REAL),
    "vllm-http": ("vLLM", "HTTP", REAL),
    "vllm-grpc": ("vLLM", "gRPC", REAL),
    "vllm-zmq": ("vLLM", "ZMQ", REAL),
    "sglang-http": ("SGLang", "HTTP", SIMULATED),
    "sglang-grpc": ("SGLang", "gRPC", SIMULATED),
    "tokenspeed-grpc": ("TokenSpeed", "gRPC", SIMULATED),
    "tokenspeed-zmq": ("TokenSpeed", "ZMQ", SIMULATED),
    "trtllm-grpc": ("TensorRT-LLM", "gRPC", SIMULATED),
    "mlx-grpc": ("MLX", "gRPC", SIMULATED),
}
FEATURES = {
    "constraints": "constraints",
    "prompt_logprobs": "prompt logprobs",
    "filtered_logprobs": "filtered logprobs",
    "searches_beams": "beams",
    "cache_events": "KV events",
    "flushes": "flush",
    "pins_ranks": "ranks",
}
HEAD = "Engine", "Transport", "Media", "Handoff", "Encoder", "Also has", "Lacks", "Tried on"


def cells(name, can, encodes):
    engine, transport, tried = ROWS[name]
    handoff = can["handoff"] and ("parallel" if can["handoff"]["parallel"] else "sequential")
    media = ", ".join(can["media"]["modalities"]) if can["takes_tokens"] else "relayed"
    has = ", ".join(words for field, words in FEATURES.items() if can[field])
    lacks = ", ".join(f"`{each}`" for each in can["lacks"] if can["takes_tokens"])
    return engine, transport, media, handoff or "", "yes" if encodes else "", has, lacks, tried


@pytest.mark.slow
async def test_the_table_is_current(rig, tmp_path, smollm):
    client, model = await rig.gateway(), write_qwen3_vl(tmp_path, smollm)
    seeing = MediaSupport(modalities=frozenset({"image", "video", "audio"}))
    for name in ROWS:
        for role in "prefill", "encode":
            if name == "built-in":
                worker = await rig.stack.enter_async_context(
                    start(model, role=role, handoff_transport="plain")
                )
                await client.post("/workers", {"url": f"grpc://{worker.address}"})
            else:
                await register(client, await rig.worker(**ENGINES[name], role=role, vision=seeing), role)
    await client.until_statuses(*["ready"] * 2 * len(ROWS))
    found = [worker["capabilities"] for worker in await client.workers()]
    # An engine in a role takes no rank, so that column is a plain worker's.
    plain = await rig.gateway(await rig.worker(**ENGINES["tokenspeed-grpc"], ranks=2))
    found[2 * list(ROWS).index("tokenspeed-grpc")]["pins_ranks"] = (await plain.workers())[0]["capabilities"][
        "pins_ranks"
    ]

    rows = [
        cells(name, *each)
        for name, each in zip(
            ROWS, zip(found[::2], [e["encodes"] for e in found[1::2]], strict=True), strict=True
        )
    ]
    table = "".join(f"| {' | '.join(row)} |\n" for row in [HEAD, ["---"] * len(HEAD), *rows])

    if os.environ.get("HERDER_RECORD"):
        PAGE.write_text(TABLE.sub(table, PAGE.read_text()))
    assert TABLE.search(PAGE.read_text())[0] == table, "run: make reference"
