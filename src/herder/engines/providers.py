"""Hosted APIs: OpenAI, those that imitate it, and Anthropic."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager

from msgspec.structs import replace

from herder.core.call import Call
from herder.core.capabilities import Capabilities, EngineInfo, Load
from herder.core.errors import WorkerError
from herder.engines.base import WorkerSocket, with_key
from herder.engines.failures import WorkerErrors, http_refusal
from herder.engines.http.engine import ABSENT
from herder.engines.http.reports import OPENAI_DIALECTS, listed_models
from herder.engines.http.sockets import open_socket
from herder.engines.redaction import Secrets
from herder.engines.urls import ConnectionMode, WorkerUrl
from herder.net.http1 import HttpClient, ReplySink, WholeReply

RELIST_SECS = 600.0
ANTHROPIC_VERSION = "2023-06-01"
DOMAINS = {"openai.com": "openai", "anthropic.com": "anthropic", "x.ai": "openai", "googleapis.com": "openai"}
GEMINI_HOST = "generativelanguage.googleapis.com"


class Provider(ABC):
    """It is never polled for health or load. Failed requests open its breaker."""

    connection_mode: ConnectionMode = "http"
    _capabilities: Capabilities
    _models_path = "/models"

    def __init__(self, client: HttpClient, url: WorkerUrl) -> None:
        self._client = client
        self._url = url
        self._base = url.prefix + "/v1"
        """What stands in the place of a route's `/v1`."""
        self._listed: tuple[str | None, float, EngineInfo] | None = None
        """With which key, when, and what came of it."""
        self.api_key: str | None = None

    @abstractmethod
    def _headers(self, key: str | None, client_headers: Mapping[str, str]) -> dict[str, str]: ...

    def _address(self, path: str) -> str:
        return self._base + path.removeprefix("/v1")

    def _headers_for(self, call: Call) -> dict[str, str]:
        # A client's key is among the forwarded headers only if the gateway checks none.
        own_key = call.forwarded.get("authorization", "").rpartition(" ")[2]
        return self._headers(self.api_key or own_key, call.headers)

    def post(self, path: str, body: bytes, sink: ReplySink, call: Call) -> Awaitable[None]:
        return self.post_form(path, body, "application/json", sink, call)

    async def post_form(self, path: str, body: bytes, content_type: str, sink: ReplySink, call: Call) -> None:
        headers = {"content-type": content_type, **self._headers_for(call)}
        with WorkerErrors():
            await self._client.request("POST", self._address(path), sink, headers, body, call.flow)

    def socket(
        self, target: str, protocols: Sequence[str], call: Call
    ) -> AbstractAsyncContextManager[WorkerSocket]:
        return open_socket(self._client, self._address(target), self._headers_for(call), protocols)

    async def describe(self) -> EngineInfo:
        now, known = time.monotonic(), None
        if self._listed and self._listed[0] == self.api_key:
            _, when, known = self._listed
            if now - when < RELIST_SECS:
                return known
        try:
            models = await self._list_models()
        except WorkerError:
            if known is None:
                raise
            models = known.models
        capabilities = replace(self._capabilities, any_model=not models)
        info = EngineInfo(models=models, capabilities=capabilities, runtime="external")
        self._listed = self.api_key, now, info
        return info

    async def _list_models(self) -> tuple[str, ...]:
        return await self._models_under(self._base)

    async def _models_under(self, base: str) -> tuple[str, ...]:
        reply = WholeReply()
        with WorkerErrors():
            await self._client.request(
                "GET", base + self._models_path, reply, self._headers(self.api_key, {})
            )
        if reply.status < 300:
            # Gemini lists its models under a prefix that its users leave out.
            return tuple(name.removeprefix("models/") for name in listed_models(bytes(reply.content)))
        if reply.status in (*ABSENT, 403) or (reply.status in (400, 401) and not self.api_key):
            return ()
        raise Secrets(self._url, self.api_key).hide_in(http_refusal(reply.status, bytes(reply.content)))

    async def check_health(self) -> None:  # noqa: B027 - there is nothing to ask
        pass

    async def loads(self) -> Sequence[Load]:
        return ()

    async def flush_cache(self) -> None:
        raise WorkerError("A provider's cache cannot be flushed", status=501)

    async def model_info(self) -> bytes:
        return b"{}"

    async def server_info(self) -> bytes:
        return b"{}"

    def disconnect(self) -> None:
        self._client.disconnect()


class OpenAiProvider(Provider):
    _capabilities = Capabilities(dialects=OPENAI_DIALECTS, embeds=True, flushes=False, hosted=True)

    def __init__(self, client: HttpClient, url: WorkerUrl) -> None:
        super().__init__(client, url)
        self._base = "/v1beta/openai" if url.host == GEMINI_HOST and not url.prefix else url.api_base

    def _headers(self, key: str | None, client_headers: Mapping[str, str]) -> dict[str, str]:
        return with_key({}, key)

    async def _list_models(self) -> tuple[str, ...]:
        """Some APIs have no version in their paths, which only asking shows."""
        models, bare = await super()._list_models(), self._url.prefix
        if not models and self._base != bare:
            with contextlib.suppress(WorkerError):
                if models := await self._models_under(bare):
                    self._base = bare
        return models


class AnthropicProvider(Provider):
    _capabilities = Capabilities(
        dialects=frozenset({"messages"}), flushes=False, hosted=True, counts_tokens=True
    )
    _models_path = "/models?limit=1000"

    def _headers(self, key: str | None, client_headers: Mapping[str, str]) -> dict[str, str]:
        headers = {"anthropic-version": client_headers.get("anthropic-version") or ANTHROPIC_VERSION}
        if betas := client_headers.get("anthropic-beta"):
            headers["anthropic-beta"] = betas.replace(", ", ",")
        if not key or key.startswith("sk-ant-oat"):  # An OAuth token is a bearer token.
            return with_key(headers, key)
        return headers | {"x-api-key": key}


PROVIDERS: Mapping[str, type[Provider]] = {"openai": OpenAiProvider, "anthropic": AnthropicProvider}


def provider_of(url: WorkerUrl, named: str | None, runtime: str | None, backend: str | None) -> str | None:
    """A key of `PROVIDERS`, or None for an engine. What is said of this worker goes before `--backend`."""
    if url.connection_mode not in ("http", None):
        return None
    if named:
        return named if named in PROVIDERS else "openai"
    host = "." + url.host.removesuffix(".")
    if known := next((name for domain, name in DOMAINS.items() if host.endswith("." + domain)), None):
        return known
    general = backend if backend in PROVIDERS else None
    if runtime == "external":
        return general or "openai"
    return general if runtime is None else runtime if runtime in PROVIDERS else None
