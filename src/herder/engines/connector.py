"""Finds the adapter for the engine behind a URL."""

import asyncio
import ssl
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING

from herder.core.capabilities import EngineInfo
from herder.core.errors import WorkerError
from herder.core.metrics import Metrics
from herder.core.reloader import Reloader
from herder.engines.base import Engine, Target
from herder.engines.grpc.detect import adapter_for
from herder.engines.http.engine import OpenAiHttp
from herder.engines.providers import PROVIDERS
from herder.engines.urls import WorkerUrl
from herder.net.endpoint import Endpoint
from herder.net.grpc import GrpcChannel
from herder.net.http1 import HttpClient
from herder.net.tls import client_context
from herder.settings.gateway import GatewaySettings
from herder.wire.sender import TensorSender

if TYPE_CHECKING:
    from herder.engines.zmq.links import Links


class Connector:
    def __init__(self, settings: GatewaySettings, metrics: Metrics | None = None) -> None:
        self._settings = settings
        self.tensors = TensorSender(settings, metrics or Metrics())
        self._tls: dict[str, ssl.SSLContext] = {}
        self._links: Links | None = None
        self._holders: Counter[str] = Counter()

    async def close(self) -> None:
        await self.tensors.close()
        if self._links:
            self._links.close()

    def hold(self, url: WorkerUrl) -> Callable[[], None]:
        """Until the result is called, what the gateway binds for this worker stays bound."""
        path = url.prefix if url.connection_mode == "zmq" else ""

        def release() -> None:
            self._holders[path] -= 1
            if not self._holders[path]:
                del self._holders[path]
                if self._links:
                    self._links.release(path)

        self._holders[path] += 1
        return release

    def follow_certificates(self, reloader: Reloader) -> None:
        """Those that are named are checked at the start, rather than at the first secure worker."""
        settings = self._settings
        paths = [*settings.ca_cert_paths, settings.client_cert_path, settings.client_key_path]
        reloader.watch(paths, self._tls_contexts, self._tls.update)

    async def detect(self, target: Target) -> tuple[Engine, EngineInfo]:
        """Asks each adapter that fits the URL in turn. Raises the first one's error if none answers."""
        errors = []
        mode = "http" if target.provider else target.url.connection_mode or target.mode
        for each in [mode] if mode else ["http", "grpc"]:
            try:
                return await {"http": self._http, "grpc": self._grpc, "zmq": self._zmq}[each](target)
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

    async def _zmq(self, target: Target) -> tuple[Engine, EngineInfo]:
        if target.url.scheme != "ipc":
            raise WorkerError("A ZMQ worker's URL is ipc://PATH")
        module = await asyncio.to_thread(import_module, "herder.engines.zmq.links")
        self._links = links = self._links or module.Links(self._settings)
        engine = await links.engine(target)
        return engine, await engine.describe()

    async def _endpoint(self, url: WorkerUrl, protocol: str) -> Endpoint:
        if url.secure and not self._tls:
            self._tls.update(await asyncio.to_thread(self._tls_contexts))
        return Endpoint(url.host, url.port, (lambda: self._tls[protocol]) if url.secure else None)

    def _tls_contexts(self) -> dict[str, ssl.SSLContext]:
        settings = self._settings
        files = settings.ca_cert_paths, settings.client_cert_path, settings.client_key_path
        return {protocol: client_context(protocol, *files) for protocol in ("http/1.1", "h2")}


@contextmanager
def _undone_on_failure(undo: Callable[[], None]) -> Iterator[None]:
    try:
        yield
    except BaseException:
        undo()
        raise
