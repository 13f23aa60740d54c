"""Finds the adapter for the engine behind a URL."""

import asyncio
import ssl

from herder.core.capabilities import EngineInfo
from herder.core.errors import WorkerError
from herder.core.metrics import Metrics
from herder.engines.base import Engine
from herder.engines.http import OpenAiHttp
from herder.engines.providers import PROVIDERS
from herder.engines.urls import WorkerUrl
from herder.engines.vllm_grpc import VllmGrpc
from herder.net.endpoint import Endpoint
from herder.net.grpc import GrpcChannel
from herder.net.http1 import HttpClient
from herder.net.tls import client_context
from herder.settings.gateway import GatewaySettings
from herder.wire.sender import TensorSender


class Connector:
    def __init__(self, settings: GatewaySettings, metrics: Metrics | None = None) -> None:
        self._settings = settings
        self.tensors = TensorSender(settings, metrics or Metrics())
        self._tls: dict[str, ssl.SSLContext] = {}

    async def check_certificates(self) -> None:
        """Raises `SetupError` now, rather than at the first secure worker."""
        settings = self._settings
        if settings.ca_cert_paths or settings.client_cert_path or settings.client_key_path:
            await self._tls_context("http/1.1")

    async def detect(
        self,
        url: WorkerUrl,
        mode: str | None,
        runtime: str | None,
        api_key: str | None,
        provider: str | None = None,
    ) -> tuple[Engine, EngineInfo]:
        """Asks each adapter that fits the URL in turn. Raises the first one's error if none answers."""
        errors = []
        mode = "http" if provider else url.connection_mode or mode
        for each in [mode] if mode else ["http", "grpc"]:
            engine = await (self._http(url, runtime, provider) if each == "http" else self._grpc(url))
            engine.api_key = api_key
            try:
                return engine, await engine.describe()
            except WorkerError as error:
                engine.disconnect()
                errors.append(error)
            except BaseException:
                engine.disconnect()
                raise
        raise errors[0]

    async def _http(self, url: WorkerUrl, runtime: str | None, provider: str | None) -> Engine:
        settings = self._settings
        client = HttpClient(await self._endpoint(url, "http/1.1"), settings.upstream_pool_idle_timeout_secs)
        if provider:
            return PROVIDERS[provider](client, url)
        return OpenAiHttp(client, url.prefix, settings.health_check_endpoint, runtime or settings.backend)

    async def _grpc(self, url: WorkerUrl) -> Engine:
        return VllmGrpc(GrpcChannel(await self._endpoint(url, "h2")), self.tensors)

    async def _endpoint(self, url: WorkerUrl, protocol: str) -> Endpoint:
        return Endpoint(url.host, url.port, await self._tls_context(protocol) if url.secure else None)

    async def _tls_context(self, protocol: str) -> ssl.SSLContext:
        if protocol not in self._tls:
            settings = self._settings
            self._tls[protocol] = await asyncio.to_thread(
                client_context,
                protocol,
                settings.ca_cert_paths,
                settings.client_cert_path,
                settings.client_key_path,
            )
        return self._tls[protocol]
