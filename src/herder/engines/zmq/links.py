"""A gateway's ZMQ links. The ranks of one worker share theirs."""

import asyncio

from herder.core.errors import SetupError
from herder.engines.base import Engine, Target
from herder.engines.zmq.engine import ZmqEngine
from herder.engines.zmq.folder import prepare_folder
from herder.engines.zmq.link import Link
from herder.settings.gateway import GatewaySettings
from herder.wire.zmq_addresses import handshake_address, socket_files


class Links:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._binding = asyncio.Lock()
        self._links: dict[str, Link] = {}

    async def engine(self, target: Target) -> Engine:
        """Waits for the handshake."""
        settings, path = self._settings, target.url.prefix
        if not (model := target.model or settings.model_path):
            raise SetupError("A ZMQ engine does not name its model: give --model-path, or its model_id")
        await asyncio.to_thread(prepare_folder, socket_files(path))
        async with self._binding:
            link = self._links.get(path) or await self._bind(path, target)
        while len(link.living()) < link.count and not (target.url.rank is not None and link.living()):
            await link.until_change()
        return ZmqEngine(link, target, model)

    def release(self, path: str) -> None:
        if link := self._links.pop(path, None):
            link.close()

    def close(self) -> None:
        for path in list(self._links):
            self.release(path)

    async def _bind(self, path: str, target: Target) -> Link:
        link = Link(path, self._settings.zmq_engine_count, self._settings.health_check_timeout_secs)
        try:
            await link.bind(target.handshake_address or handshake_address(path))
        except BaseException:
            link.close()
            raise
        self._links[path] = link
        return link
