"""A worker's one-sided reads from the arenas of its gateways."""

import asyncio
import uuid
from concurrent.futures import ThreadPoolExecutor

from herder.settings.transport import TransportSettings
from herder.wire.descriptor import STAMP, STAMP_BYTES, Descriptor
from herder.wire.metadata import fetch_metadata
from herder.wire.nixl import Agent, NixlError
from herder.wire.shm import TransferFailed
from herder.wire.tensors import Buffer

MAX_GATEWAYS = 32


def _new_agent() -> Agent:
    return Agent(f"herder-worker-{uuid.uuid4().hex}")


class _Link:
    """To one gateway. It has its own agent, since all gateways' agents bear one name, and its own thread,
    so that a gateway that hangs holds up no other."""

    def __init__(self) -> None:
        self.thread = ThreadPoolExecutor(1, "herder-pull")
        self._agent: Agent | None = None
        self._peer = ""
        self._epoch = -1

    def read(self, descriptor: Descriptor, size: int, timeout: float) -> memoryview:
        if descriptor.epoch != self._epoch:
            self._disconnect()
        try:
            if self._agent is None:
                metadata = fetch_metadata(descriptor.host, descriptor.port)
                self._agent, self._epoch = _new_agent(), descriptor.epoch
                self._peer = self._agent.meet(metadata)
            return self._agent.read(self._peer, descriptor.address, size, descriptor.notification, timeout)
        except NixlError:
            self._disconnect()
            raise

    def close(self) -> None:
        self.thread.submit(self._disconnect)
        self.thread.shutdown(wait=False)

    def _disconnect(self) -> None:
        if self._agent:
            self._agent.close()
        self._agent = None


class Puller:
    def __init__(self, settings: TransportSettings) -> None:
        """Raises `NixlError` unless an agent really starts here."""
        _new_agent().close()
        self._read_timeout = settings.rdma_read_timeout_s
        self._whole_timeout = settings.rdma_landing_wait_s + settings.rdma_read_timeout_s
        self._links: dict[tuple[str, int], _Link] = {}

    async def pull(self, descriptor: Descriptor, size: int) -> Buffer:
        link = self._link(descriptor.host, descriptor.port)
        reading = link.thread.submit(link.read, descriptor, size + STAMP_BYTES, self._read_timeout)
        try:
            slot = await asyncio.wait_for(asyncio.wrap_future(reading), self._whole_timeout)
        except (NixlError, OSError) as error:
            raise TransferFailed(f"A tensor could not be pulled: {str(error) or 'timed out'}") from None
        stamp = STAMP.pack(descriptor.generation)
        if slot[: STAMP.size] != stamp or slot[-STAMP.size :] != stamp:
            raise TransferFailed("A tensor could not be pulled: the gateway had freed its slot")
        return slot[STAMP.size : -STAMP.size]

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()

    def _link(self, host: str, port: int) -> _Link:
        link = self._links.pop((host, port)) if (host, port) in self._links else _Link()
        self._links[host, port] = link
        if len(self._links) > MAX_GATEWAYS:
            self._links.pop(next(iter(self._links))).close()
        return link
