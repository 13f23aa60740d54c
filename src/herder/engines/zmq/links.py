"""A gateway's ZMQ links. The ranks of one worker share theirs."""

import asyncio

import zmq

from herder.core.errors import SetupError
from herder.engines.base import Engine, Target
from herder.engines.zmq.engine import ZmqEngine
from herder.engines.zmq.link import Link
from herder.engines.zmq.sockets import prepare_folder
from herder.settings.gateway import GatewaySettings
from herder.wire.zmq_addresses import handshake_address, socket_files


class Links:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._context = zmq.Context()
        self._links: dict[str, Link] = {}

    async def engine(self, target: Target) -> Engine:
        """Waits for the handshake."""
        settings, path = self._settings, target.url.prefix
        if not (model := target.model or settings.model_path):
            raise SetupError("A ZMQ engine does not name its model: give --model-path, or its model_id")
        await asyncio.to_thread(prepare_folder, socket_files(path))
        if path not in self._links:
            link = Link(self._context, path, settings.zmq_engine_count, settings.health_check_timeout_secs)
            try:
                link.bind(target.handshake_address or handshake_address(path))
            except SetupError:
                link.close()
                raise
            self._links[path] = link
        link = self._links[path]
        while len(link.living()) < link.count and not (target.url.rank is not None and link.living()):
            await link.until_change()
        return ZmqEngine(link, target, model)

    def release(self, path: str) -> None:
        if link := self._links.pop(path, None):
            link.close()

    async def close(self) -> None:
        for path in list(self._links):
            self.release(path)
        await asyncio.to_thread(self._context.term)
