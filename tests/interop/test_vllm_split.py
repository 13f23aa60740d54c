"""Prefill and decode on real vLLM, with the KV cache moved by NIXL."""

import re
import urllib.request
from contextlib import ExitStack

import pytest

from tests.interop import peers, scenarios
from tests.interop.scenarios import MODEL
from tests.interop.test_vllm_zmq import until_ready

pytestmark = [pytest.mark.interop, pytest.mark.timeout(900)]

FLAGS = ("--max-model-len", 2048, "--block-size", 32, "--enable-prompt-tokens-details")
LONG = {"model": MODEL, "prompt": "One sheep, two goats. " * 40, "temperature": 0, "max_tokens": 4}


def tokens_received(url):
    """By vLLM's own count."""
    with urllib.request.urlopen(f"{url}/metrics") as reply:
        return float(
            re.search(r"^vllm:external_prefix_cache_hits_total\S* (\S+)", reply.read().decode(), re.M)[1]
        )


@pytest.mark.parametrize("pair", ["grpc+grpc", "http+http", "zmq+http"])
async def test_the_kv_cache_moves(rig, tmp_path, smollm, caplog, pair):
    with ExitStack() as stack:
        prefill, decode = (
            stack.enter_context(peers.nixl_vllm(tmp_path, smollm, MODEL, protocol, role, *FLAGS))
            for protocol, role in zip(pair.split("+"), ("prefill", "decode"), strict=True)
        )
        model = {"model_path": MODEL, "tokenizer_path": str(smollm)} if "zmq" in pair else {}
        client = await rig.gateway(pd_disaggregation=True, prefill=(prefill,), decode=(decode,), **model)
        await until_ready(client)

        first, second = [await client.openai.completions.create(**LONG) for _ in range(2)]

        assert first.choices == second.choices
        assert first.usage.prompt_tokens_details.cached_tokens == 0
        assert second.usage.prompt_tokens_details.cached_tokens > 200
        if pair.endswith("http"):
            assert tokens_received(decode) >= first.usage.prompt_tokens - 1
        for name in "chat", "streamed_chat", "several_choices", "logprobs", "echoed_batch", "json_schema":
            await getattr(scenarios, name)(client)
        assert await client.metric("herder_pd_handoffs_total", outcome="moved") >= 9
        assert await client.metric("smg_pd_kv_transfer_failures_total") == 0, caplog.text
