"""LiteLLM's proxy on the HTTP lane. It cannot keep the pace of 64 streams, so both get 8."""

import json
import os
import secrets
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.case import Figure, Options
from benchmarks.client import Chat
from benchmarks.cpu import OUTPUT_TOKENS, PACED, SHORT_PROMPT, SHORT_REPLY, chats_of, spend
from benchmarks.inputs import smollm_tokenizer
from benchmarks.processes import MODEL, Gateway, answers, engine_flags, free_ports, gateway, running, workers
from herder.core.errors import SetupError

STREAMS, REQUESTS = 8, 200
OFFLINE = ("LITELLM_LOCAL_MODEL_COST_MAP=True", "LITELLM_TELEMETRY=False", "LITELLM_LOG=ERROR")


async def beside_litellm(options: Options) -> list[Figure]:
    """CPU for a token and for a short request, and memory, beside LiteLLM, which HERDER_LITELLM names."""
    if not (binary := shutil.which(os.environ.get("HERDER_LITELLM") or "litellm")):
        raise SetupError("LiteLLM was not found: install litellm[proxy] elsewhere, and set HERDER_LITELLM")
    token = Figure("CPU per streamed token", "µs", baseline="litellm")
    request = Figure("CPU per short request", "µs", baseline="litellm")
    memory = Figure("Peak memory", "MB", baseline="litellm")
    flags = "--protocol", "http", "--tokenizer-path", str(smollm_tokenizer().folder), *engine_flags(PACED)
    (port,), key = free_ports(1), f"sk-{secrets.token_hex(32)}"

    def keyed(chats: list[Chat]) -> list[Chat]:
        return [chat.with_header(f"Authorization: Bearer {key}") for chat in chats]

    with tempfile.TemporaryDirectory() as folder:
        async with workers(*flags) as fleet, gateway("herder", fleet.urls) as herder:
            route = {"model": f"hosted_vllm/{MODEL}", "api_base": f"{fleet.urls[0]}/v1"}
            config = {
                "model_list": [{"model_name": MODEL, "litellm_params": route}],
                "litellm_settings": {"telemetry": False},
            }
            (path := Path(folder, "config.yaml")).write_text(json.dumps(config))
            command = [
                "env",
                *OFFLINE,
                f"LITELLM_MASTER_KEY={key}",
                binary,
                "--config",
                str(path),
                "--host",
                "127.0.0.1",
                "--port",
                str(port),
            ]
            async with running(command) as (process, session):
                session.headers["authorization"] = f"Bearer {key}"
                await process.until(lambda: answers(session, f"http://127.0.0.1:{port}"))
                targets = {
                    "herder": herder,
                    "litellm": Gateway("litellm", f"http://127.0.0.1:{port}", process, 0),
                }
                for number, name in replace(options, gateways=list(targets)).turns():
                    spent, _ = await spend(
                        targets[name], keyed(chats_of(STREAMS, OUTPUT_TOKENS, number)), STREAMS
                    )
                    token.add(name, spent / (STREAMS * OUTPUT_TOKENS) * 1e6)
                    short = chats_of(REQUESTS, SHORT_REPLY, number, prompt_tokens=SHORT_PROMPT, stream=False)
                    request.add(name, (await spend(targets[name], keyed(short), STREAMS))[0] / REQUESTS * 1e6)
                for name, target in targets.items():
                    memory.add(name, target.process.peak_bytes() / 1e6)
    return [token, request, memory]


CASES = {"litellm": beside_litellm}
