"""Finds the adapter for the engine behind a URL."""

import asyncio
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from herder.core.capabilities import EngineInfo
from herder.core.errors import WorkerError
from herder.core.metrics import Metrics
from herder.engines.base import Engine, Target
from herder.engines.grpc.detect import adapter_for
from herder.engines.http import OpenAiHttp
from herder.engines.providers import PROVIDERS
from herder.engines.urls import WorkerUrl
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

    async def detect(self, target: Target) -> tuple[Engine, EngineInfo]:
        """Asks each adapter that fits the URL in turn. Raises the first one's error if none answers."""
        errors = []
        mode = "http" if target.provider else target.url.connection_mode or target.mode
        for each in [mode] if mode else ["http", "grpc"]:
            try:
                return await (self._http(target) if each == "http" else self._grpc(target))
            except WorkerError as error:
                errors.append(error)
        raise errors[0]

    async def _http(self, target: Target) -> tuple[Engine, EngineInfo]:
        settings, url = self._settings, target.url
        client = HttpClient(await self._endpoint(url, "http/1.1"), settings.upstream_pool_idle_timeout_secs)
        engine: Engine
        if target.provider:
            engine = PROVIDERS[target.provider](client, url)
        else:
            engine = OpenAiHttp(client, target, settings.health_check_endpoint, settings.backend)
        engine.api_key = target.api_key
        with _undone_on_failure(client.disconnect):
            return engine, await engine.describe()

    async def _grpc(self, target: Target) -> tuple[Engine, EngineInfo]:
        channel = GrpcChannel(await self._endpoint(target.url, "h2"))
        with _undone_on_failure(channel.disconnect):
            engine = await adapter_for(channel, target, self.tensors)
            return engine, await engine.describe()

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


@contextmanager
def _undone_on_failure(undo: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        undo()
        raise
