"""The built-in engine beside other ways to serve a small model on a CPU, and its memory while it loads."""

import asyncio
import json
import math
import os
import random
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import aiohttp

from benchmarks.case import Figure, Invalid, Options
from benchmarks.inputs import prose, smollm_folder, smollm_tokenizer
from benchmarks.processes import HERDER, free_ports, running
from herder.core.errors import SetupError
from herder.sim.vocabulary import write_tokenizer

THREADS = "1"
PROMPT_TOKENS = 64
OUTPUT_TOKENS = 64
LEAST_RATIO = {1: 1.0, 8: 1.2}
"""By the number of streams."""
ALIKE = (
    *(f"OMP_NUM_THREADS={THREADS}", "HF_HUB_OFFLINE=1", "HF_HUB_DISABLE_TELEMETRY=1", "DO_NOT_TRACK=1"),
    *("VLLM_NO_USAGE_STATS=1", "VLLM_HOST_IP=127.0.0.1", "GLOO_SOCKET_IFNAME=lo"),
    *("VLLM_CPU_OMP_THREADS_BIND=nobind", "AWS_EC2_METADATA_DISABLED=true"),
)
VLLM_FLAGS = (
    *("--enforce-eager", "--max-model-len", "2048", "--max-num-seqs", "16"),
    *("--kv-cache-memory-bytes", str(2**29), "--gpu-memory-utilization", "0.1"),
)
MIXTURE = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": 4608,
    "hidden_size": 1024,
    "head_dim": 64,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "num_hidden_layers": 8,
    "num_experts": 48,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 512,
    "max_position_embeddings": 256,
}


def _commands(model: str) -> dict[str, list[str]]:
    if not Path(vllm := os.environ.get("HERDER_VLLM", "")).is_file():
        raise SetupError("Set HERDER_VLLM to the `vllm` command of an environment that has vLLM for CPU")
    transformers = str(Path(sys.executable).with_name("transformers"))
    batching = ["--continuous-batching", "--cb-block-size", "32", "--cb-num-blocks", "256"]
    return {
        "herder": [*HERDER, "serve", model, "--device", "cpu", "--prometheus-port", "0"],
        "transformers": [transformers, "serve", model, "--device", "cpu", *batching],
        "vllm": [vllm, "serve", model, *VLLM_FLAGS],
    }


async def _tokens_a_second(session: aiohttp.ClientSession, url: str, streams: int, seed: object) -> float:
    """Each server's own count of tokens, over the time from the first request to the last byte."""
    chance, timeout = random.Random(f"{seed} {streams}"), aiohttp.ClientTimeout(total=600)

    async def stream(text: str) -> int:
        body = {
            "model": str(smollm_folder()),
            "messages": [{"role": "user", "content": f"Write a long story that begins: {text}"}],
            "max_tokens": OUTPUT_TOKENS,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        async with session.post(f"{url}/v1/chat/completions", json=body, timeout=timeout) as reply:
            raw = await reply.text()
        events = [json.loads(line[5:]) for line in raw.splitlines() if line.startswith("data: {")]
        if not (usages := [event["usage"] for event in events if event.get("usage")]):
            raise Invalid(f"A reply has no usage: {raw[-300:]}")
        return int(usages[-1]["completion_tokens"])

    texts = [prose(PROMPT_TOKENS, smollm_tokenizer(), chance) for _ in range(streams)]
    started = time.monotonic()
    return sum(await asyncio.gather(*map(stream, texts))) / (time.monotonic() - started)


async def throughput(options: Options) -> list[Figure]:
    """SmolLM2 in float32 on one thread: the built-in engine, `transformers serve` and vLLM (HERDER_VLLM)."""
    figures = {
        streams: Figure(f"Output at {streams} streams", "tokens/s", min_ratio=least, baseline="the better")
        for streams, least in LEAST_RATIO.items()
    }
    for name, command in _commands(str(smollm_folder(weights=True))).items():
        (port,) = free_ports(1)
        listening = "--host", "127.0.0.1", "--port", str(port), "--dtype", "float32"
        url = f"http://127.0.0.1:{port}"
        async with running(["env", *ALIKE, *command, *listening]) as (process, session):

            async def answers(session: aiohttp.ClientSession = session, url: str = url) -> object:
                with suppress(aiohttp.ClientError, Invalid):
                    return await _tokens_a_second(session, url, 1, "warm-up")
                return False

            await process.until(answers, seconds=600)
            for number in range(options.rounds):
                for streams, figure in figures.items():
                    figure.add(name, await _tokens_a_second(session, url, streams, number))
    for figure in figures.values():
        better = max(("transformers", "vllm"), key=figure.medians.__getitem__)
        figure.samples["the better"] = figure.samples[better]
    return list(figures.values())


def _write_mixture(folder: Path, config: dict[str, object]) -> int:
    """One shard for each layer, in float32. Returns the bytes of all weights."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(config))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    index = {name: f"{name.split('.')[2] if '.layers.' in name else 'rest'}.safetensors" for name in shapes}
    for file in set(index.values()):
        weights = {name: torch.randn(shape) / 50 for name, shape in shapes.items() if index[name] == file}
        save_file(weights, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return 4 * sum(map(math.prod, shapes.values()))


async def _peak_of_loading(config: dict[str, object]) -> tuple[int, float]:
    with tempfile.TemporaryDirectory(prefix="herder-bench-") as folder:
        size = _write_mixture(Path(folder), config)
        command = [*HERDER, "worker", folder, "--port", "0", "--device", "cpu", "--quantization", "fp8"]
        async with running(command) as (process, _):

            async def ready() -> bool:
                return "Worker ready" in process.output()

            await process.until(ready)
            return size, process.peak_bytes()


async def fp8_loading(options: Options) -> list[Figure]:
    """Peak memory while a random 2.5 GB mixture of experts is converted to FP8."""
    tiny = {"hidden_size": 64, "num_hidden_layers": 1, "num_experts": 2, "moe_intermediate_size": 8}
    _, interpreter = await _peak_of_loading(MIXTURE | tiny)
    size, peak = await _peak_of_loading(MIXTURE)
    return [
        Figure("Weights as float32", "MB", {"herder": [size / 1e6]}, min_value=2000),
        Figure("Peak memory with a tiny model", "MB", {"herder": [interpreter / 1e6]}),
        Figure(
            "Further peak memory",
            "% of float32",
            {"herder": [(peak - interpreter) / size * 100]},
            max_value=40,
        ),
    ]


CASES = {"engine-throughput": throughput, "engine-fp8": fp8_loading}
