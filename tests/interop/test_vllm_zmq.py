"""Herder on real vLLM's EngineCore, with no server between them."""

import asyncio
import time

import pytest

from tests.interop import peers, scenarios
from tests.interop.qwen_media import Conversation
from tests.worker.vision_models import VisionReference, write_qwen3_vl

pytestmark = [pytest.mark.interop, pytest.mark.timeout(900)]


async def until_ready(client):
    async with asyncio.timeout(peers.START_SECONDS):
        while (await client.get("/readiness")).status != 200:  # noqa: ASYNC110
            await asyncio.sleep(0.2)


async def test_text_then_a_death_and_a_restart(rig, tmp_path, smollm):
    with peers.socket_path() as path:
        client = await rig.gateway(
            f"ipc://{path}", wait=False, model_path=scenarios.MODEL, tokenizer_path=str(smollm)
        )
        with peers.headless_vllm(tmp_path, smollm, path, "--max-model-len", 2048, "--block-size", 32):
            await until_ready(client)
            for scenario in scenarios.SCENARIOS:
                await scenario(client)
            assert (await client.post("/flush_cache")).data["workers_flushed"] == 1
            await scenarios.cached_tokens(client)
        killed = time.monotonic()
        await client.until_statuses("not_ready")
        print(f"The engine's death was noticed in {time.monotonic() - killed:.2f} s")

        with peers.headless_vllm(tmp_path, smollm, path, "--max-model-len", 2048):
            await until_ready(client)
            await scenarios.chat(client)


@pytest.mark.parametrize("flags", [(), ("--no-mm-device-do-normalize",)], ids=["default", "not-on-device"])
async def test_pixels_are_normalized_once(rig, tmp_path, smollm, flags):
    checkpoint = write_qwen3_vl(tmp_path / "checkpoint", smollm)
    reference = VisionReference(checkpoint)
    with (
        peers.socket_path() as path,
        peers.headless_vllm(tmp_path, checkpoint, path, *peers.MEDIA_FLAGS, *flags),
    ):
        client = await rig.gateway(f"ipc://{path}", wait=False, model_path=str(checkpoint))
        await until_ready(client)

        for media in "image", "video", "image video image":
            await Conversation(checkpoint, media).check(client, reference)

        dtype = (await client.workers())[0]["capabilities"]["media"]["dtype"]
        assert dtype == ("float32" if flags else "uint8")
