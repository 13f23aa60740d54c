"""The OpenAI-compatible server under test: where it is, and what is sent to it."""

import re
from dataclasses import dataclass, field
from typing import Literal

import aiohttp
import msgspec
from yarl import URL

from herder.core.errors import SetupError
from herder.sim.load.stream import error_message

PATHS = {"chat": "chat/completions", "completions": "completions"}
MAX_REPLY_BYTES = 4 << 20
DISCOVERY_TIMEOUT = 30


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


@dataclass(frozen=True)
class Endpoint:
    url: str
    """The server's address, its base URL with `/v1`, or the URL of a route."""
    api: Literal["chat", "completions"] = "chat"
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)
    ignore_eos: bool = True

    def __post_init__(self) -> None:
        if self.api_key and not (self.api_key.isascii() and self.api_key.isprintable()):
            raise SetupError("the API key holds a character that cannot be sent in a header")
        if self.base.user is not None and self.api_key:
            raise SetupError("give a user in the URL or an API key, not both")

    @property
    def base(self) -> URL:
        try:
            url = URL(self.url if "://" in self.url else f"http://{self.url}")
        except ValueError as error:
            raise SetupError(f"the server's URL is not valid: {error}") from None
        if url.scheme not in ("http", "https") or not url.host:
            raise SetupError("the server's URL must look like http://HOST:PORT or https://HOST/v1")
        path = re.sub(r"(/chat)?/completions$", "", url.path.rstrip("/"))
        return url.with_path(path if re.search(r"/v\d", path) else f"{path}/v1", keep_query=True)

    @property
    def address(self) -> str:
        """Safe to show and to save."""
        return str(self.base.with_user(None).with_query(None))

    @property
    def headers(self) -> dict[str, str]:
        authorization = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        return {"Content-Type": "application/json", "Accept-Encoding": "identity", **authorization}

    def route(self, path: str) -> URL:
        return (self.base / path).with_query(self.base.query)

    def body(self, model: str, prompt: str, output_tokens: int) -> bytes:
        content = (
            {"messages": [{"role": "user", "content": prompt}]} if self.api == "chat" else {"prompt": prompt}
        )
        return msgspec.json.encode(
            {
                "model": model,
                **content,
                "max_tokens": output_tokens,
                **({"ignore_eos": True} if self.ignore_eos else {}),
                "stream": True,
                "stream_options": {"include_usage": True},
            }
        )

    async def find_model(self, http: aiohttp.ClientSession) -> str:
        """Asks even if the model is given, so that a wrong address fails before the run."""
        timeout = aiohttp.ClientTimeout(total=DISCOVERY_TIMEOUT)
        try:
            async with http.get(self.route("models"), timeout=timeout, allow_redirects=False) as reply:
                body = await read_bounded(reply)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise SetupError(f"cannot reach {self.address}: {describe(error)}") from None
        if self.model is not None:
            return self.model
        if reply.status != 200:
            advice = "pass --api-key" if reply.status in (401, 403) else "check the URL, or pass --model"
            raise SetupError(
                f"{self.address}/models answered {reply.status} ({error_message(body)}); {advice}"
            )
        try:
            models = sorted({model.id for model in msgspec.json.decode(body, type=_Models).data})
        except (ValueError, RecursionError):
            raise SetupError(f"{self.address}/models is not a list of models; pass --model") from None
        if not models:
            raise SetupError(f"{self.address} serves no model yet")
        if len(models) > 1:
            raise SetupError(f"{self.address} serves {', '.join(models[:20])}; choose one with --model")
        return models[0]


async def read_bounded(reply: aiohttp.ClientResponse) -> bytes:
    body = b""
    while len(body) < MAX_REPLY_BYTES and (chunk := await reply.content.readany()):
        body += chunk
    return body


def describe(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientPayloadError):
        return "the connection closed in the middle of the reply"
    if isinstance(error, aiohttp.ClientResponseError):  # Its text holds the URL, which may hold a key.
        return "the reply is not valid HTTP"
    return "no answer in time" if isinstance(error, TimeoutError) else str(error) or type(error).__name__
