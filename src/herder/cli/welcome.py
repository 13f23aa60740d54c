"""What `herder serve` prints once it is ready: the URL, and a request that has just been seen to work."""

import json
import shlex
import shutil
import sys
from dataclasses import dataclass, replace

import aiohttp

from herder.cli.terminal import escaped
from herder.settings.commands import ChatSettings

_TRIAL_SECS = 60
_CHAT = "/v1/chat/completions"


@dataclass(frozen=True)
class Example:
    path: str
    body: dict[str, object]
    verified: bool = True
    """If not, this machine does not trust the gateway's certificate for the address."""


def examples(model: str) -> list[Example]:
    return [
        Example(
            _CHAT, {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 64}
        ),
        Example("/v1/completions", {"model": model, "prompt": "Once upon a time", "max_tokens": 64}),
        Example("/v1/embeddings", {"model": model, "input": "Hello"}),
    ]


async def working_example(url: str, model: str, api_key: str | None, verify: bool = True) -> Example | None:
    """Tries each for one token: a base model has no chat template, and an embedding model cannot generate."""
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    async with aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(_TRIAL_SECS)) as session:
        for example in examples(model):
            body = example.body | ({"max_tokens": 1} if "max_tokens" in example.body else {})
            try:
                async with session.post(url + example.path, json=body, ssl=verify) as response:
                    if response.ok:
                        return replace(example, verified=verify)
            except aiohttp.ClientConnectorCertificateError:
                # This process holds the port, and a certificate seldom names the address that it listens on.
                return await working_example(url, model, api_key, verify=False)
            except (aiohttp.ClientError, TimeoutError, ValueError):
                break
    return None


def welcome(url: str, model: str, example: Example | None, *, needs_key: bool) -> str:
    lines = ["", f"Serving {escaped(model)} at {url}"]
    if example is not None:
        # -g: the brackets of an IPv6 address are no pattern.
        options = "-g " * ("[" in url) + "-k " * (not example.verified)
        curl = [f"curl {options}{shlex.quote(url + example.path)}"]
        curl += ["-H 'Content-Type: application/json'"]
        curl += ['-H "Authorization: Bearer $HERDER_API_KEY"'] if needs_key else []
        curl += [f"-d {shlex.quote(json.dumps(example.body))}"]
        key_note = ", with your key in HERDER_API_KEY" if needs_key else ""
        lines += ["", f"Try it from another terminal{key_note}:", "", "  " + " \\\n    ".join(curl)]
        if not example.verified:
            lines += ["", "It needs -k, since the certificate is not trusted here for this address."]
        elif example.path == _CHAT:
            lines += [
                "",
                f"  {_command()} chat" + ("" if url == ChatSettings.url else f" {shlex.quote(url)}"),
            ]
    return "\n".join([*lines, "", "Ctrl-C stops the server.", ""])


def _command() -> str:
    """`make serve` runs Herder from an environment that is not on the user's PATH."""
    return "herder" if shutil.which("herder") else f"{shlex.quote(sys.executable)} -m herder"
