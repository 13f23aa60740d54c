"""What a 1080p JPEG for Qwen3-VL costs the gateway, and what other streams notice of it."""

import asyncio
import base64
import io
import json
import shutil
import statistics
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cache
from itertools import count, islice, pairwise
from pathlib import Path

import aiohttp
import numpy as np
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer

from benchmarks.case import Figure, Invalid, Options
from benchmarks.inputs import smollm_tokenizer
from benchmarks.processes import MODEL, Gateway, engine_flags, gateway, workers
from herder.sim.engine import EngineModel

SIZE = (1920, 1080)
IMAGE_TOKENS = 60 * 34
IMAGE_VALUES = IMAGE_TOKENS * 4 * 1536
DTYPES = {"uint8": 1, "bfloat16": 2}
"""What vLLM asks for by default, and when it does not normalize on the device."""
FLAGS = {
    "inline": (),
    "shm": ("--multimodal-tensor-transport", "shm", "--mm-pixel-cache-mb", "128"),
}
WARM_UP = 3
IMAGES = 12
REPEATS = 60
PACED = EngineModel(step=0.015)
STREAMS = 8
CALM_SECONDS = 3
DISTURBING_IMAGES = 30
LIMIT_SECONDS = 120
OTHER_MODEL = "other"

SPECIAL_TOKENS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
TEMPLATE = """\
{%- for message in messages %}<|im_start|>{{ message.role + '\\n' }}
{%- if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}
{%- if part.type == 'text' %}{{ part.text }}{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}
{%- endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}{{ '<|im_start|>assistant\\n' }}"""
PREPROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "processor_class": "Qwen3VLProcessor",
    "size": {"shortest_edge": 65_536, "longest_edge": 16_777_216},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}


def _write_checkpoint(folder: Path) -> None:
    """Qwen3-VL's preprocessing settings, on SmolLM2's tokenizer."""
    source = smollm_tokenizer().folder
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS.values()))
    tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copy(source / "generation_config.json", folder)
    ids = {key: tokenizer.token_to_id(token) for key, token in SPECIAL_TOKENS.items()}
    files = {
        "config.json": {"model_type": "qwen3_vl", "vision_config": {}, **ids},
        "preprocessor_config.json": PREPROCESSOR,
        "tokenizer_config.json": {"eos_token": "<|im_end|>", "chat_template": TEMPLATE},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))


@cache
def _scene() -> np.ndarray:
    """Noise at several scales, which compresses about as a photograph does."""
    chance, total = np.random.default_rng(0), np.zeros((*SIZE[::-1], 3), np.float32)
    for cell, weight in (240, 0.55), (30, 0.25), (6, 0.13), (1, 0.07):
        noise = chance.integers(0, 256, (SIZE[1] // cell, SIZE[0] // cell, 3), np.uint8)
        total += weight * np.asarray(Image.fromarray(noise).resize(SIZE))
    return total.astype(np.uint8)


def _requests() -> Iterator[bytes]:
    """Each with another picture."""
    for number in count():
        file = io.BytesIO()
        Image.fromarray(np.roll(_scene(), number, axis=1)).save(file, "JPEG", quality=90)
        url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it?"}]
        messages = [{"role": "user", "content": content}]
        yield json.dumps({"model": MODEL, "messages": messages, "max_tokens": 1}).encode()


class Bench:
    def __init__(self, target: Gateway, path: str, dtype: str, session: aiohttp.ClientSession) -> None:
        self._target, self._path, self._dtype, self._session = target, path, dtype, session

    async def send(self, bodies: Sequence[bytes]) -> float:
        """One after the other. Returns the CPU milliseconds for each."""
        target, headers = self._target, {"content-type": "application/json"}
        sent, before = await self._sent_bytes(), target.process.cpu_seconds()
        for body in bodies:
            async with self._session.post(
                f"{target.url}/v1/chat/completions", data=body, headers=headers
            ) as reply:
                if reply.status != 200 or (await reply.json())["usage"]["prompt_tokens"] < IMAGE_TOKENS:
                    raise Invalid(f"{target.name} answered {reply.status}: {(await reply.text())[:300]}")
        spent = target.process.cpu_seconds() - before
        if await self._sent_bytes() - sent < len(bodies) * IMAGE_VALUES * DTYPES[self._dtype]:
            raise Invalid(f"{target.name} did not send the pixels by the path {self._path}")
        return 1000 * spent / len(bodies)

    async def gap_during(self, work: Awaitable[object], model: str) -> float:
        """The 99th percentile of the milliseconds between the tokens of steady streams."""
        steady = {"model": model, "prompt": "Go on", "max_tokens": 8000, "stream": True, "ignore_eos": True}
        async with AsyncExitStack() as stack:
            streams = [
                await stack.enter_async_context(
                    self._session.post(f"{self._target.url}/v1/completions", json=steady)
                )
                for _ in range(STREAMS)
            ]
            await asyncio.gather(*(stream.content.readany() for stream in streams))
            working = asyncio.ensure_future(work)
            gaps = await asyncio.gather(*(self._gaps(stream, working) for stream in streams))
            await working
        return 1000 * statistics.quantiles([gap for each in gaps for gap in each], n=100)[-1]

    async def _gaps(self, stream: aiohttp.ClientResponse, until: asyncio.Future[object]) -> list[float]:
        times = []
        while not until.done():
            if not await stream.content.readany():
                raise Invalid(f"a stream from {self._target.name} ended early")
            times.append(time.monotonic())
        return [later - earlier for earlier, later in pairwise(times)]

    async def _sent_bytes(self) -> float:
        command = self._target.process.command
        port = command[command.index("--prometheus-port") + 1]
        async with self._session.get(f"http://127.0.0.1:{port}/metrics") as reply:
            lines = [line for line in (await reply.text()).splitlines() if "smg_mm_tensor_bytes" in line]
        families = text_string_to_metric_families("\n".join(lines))
        return sum(
            each.value for one in families for each in one.samples if each.labels["path"] == self._path
        )


@asynccontextmanager
async def _benches(
    options: Options, dtype: str, path: str, model: EngineModel
) -> AsyncIterator[dict[str, Bench]]:
    async with AsyncExitStack() as stack:
        urls = []
        for name in MODEL, OTHER_MODEL:
            _write_checkpoint(folder := Path(stack.enter_context(tempfile.TemporaryDirectory())))
            flags = ["--vision", "--encoder-dtype", dtype, "--tokenizer-path", str(folder), "--no-kv-events"]
            fleet = await stack.enter_async_context(workers(*flags, "--model", name, *engine_flags(model)))
            urls += fleet.urls
        timeout = aiohttp.ClientTimeout(total=LIMIT_SECONDS)
        session = await stack.enter_async_context(aiohttp.ClientSession(timeout=timeout))
        yield {
            name: Bench(
                await stack.enter_async_context(gateway(name, urls, *FLAGS[path])),
                path,
                dtype,
                session,
            )
            for name in options.gateways
        }


async def image_cpu(options: Options) -> list[Figure]:
    """CPU for a 1080p JPEG with Qwen3-VL's preprocessing: a new one, and one that repeats."""
    requests, figures = _requests(), []
    for dtype in DTYPES:
        new = {path: Figure(f"New image, {dtype}, {path}", "ms", max_ratio=0.8) for path in FLAGS}
        repeated = Figure(f"Repeated image, {dtype}, shm", "ms")
        share = Figure("  as a share of the cheaper new image", "x", max_value=0.1)
        for path in FLAGS:
            async with _benches(options, dtype, path, EngineModel()) as benches:
                for bench in benches.values():
                    await bench.send(list(islice(requests, WARM_UP)))
                for number, name in options.turns():
                    bodies = list(islice(requests, IMAGES))
                    new[path].add(name, await benches[name].send(bodies))
                    if path == "shm":
                        repeated.add(name, cost := await benches[name].send(bodies[-1:] * REPEATS))
                        share.add(name, cost / min(each.samples[name][number] for each in new.values()))
        figures += [*new.values(), repeated, share]
    return figures


async def image_gaps(options: Options) -> list[Figure]:
    """How much the gaps in 8 streams grow while new 1080p JPEGs arrive, one after another.

    A worker in Python stalls its own streams while it parses an inline tensor, behind any gateway, so that
    row has no target.
    """
    requests, calm = _requests(), Figure("p99 gap without images, 15 ms steps", "ms")
    figures = [calm]
    for path in FLAGS:
        growths = {
            OTHER_MODEL: Figure(f"Growth, {path}, on another worker", "ms", max_value=10),
            MODEL: Figure(f"Growth, {path}, on their worker", "ms", max_value=10 if path == "shm" else None),
        }
        async with _benches(options, "uint8", path, PACED) as benches:
            for bench in benches.values():
                await bench.send(list(islice(requests, WARM_UP)))
            for _, name in options.turns():
                bench = benches[name]
                calm.add(name, usual := await bench.gap_during(asyncio.sleep(CALM_SECONDS), MODEL))
                for model, growth in growths.items():
                    sending = bench.send(list(islice(requests, DISTURBING_IMAGES)))
                    growth.add(name, await bench.gap_during(sending, model) - usual)
        figures += growths.values()
    return figures


CASES = {"media-cpu": image_cpu, "media-gaps": image_gaps}
