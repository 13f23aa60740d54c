"""The gateway's end of RDMA: slots, the NIXL agent that exposes them, and its listener."""

import asyncio
import logging
from typing import Self

from smg_grpc_proto.generated.common_pb2 import RemoteTensorHandle

from herder.settings.transport import SenderSettings
from herder.wire.descriptor import TRANSPORT, Descriptor
from herder.wire.metadata import MetadataListener
from herder.wire.nixl import Agent, NixlError
from herder.wire.slots import Slot, Slots

log = logging.getLogger(__name__)

AGENT_NAME = "smg-gateway-encode"
"""SMG's servicers ask for the agent by this name."""
POLL_SECS = 0.02


class Arena:
    def __init__(self, slots: Slots, agent: Agent, listener: MetadataListener, host: str, port: int) -> None:
        self.slots = slots
        self._agent = agent
        self._listener = listener
        self._host = host
        self._port = port
        self._timer: asyncio.TimerHandle | None = None

    @classmethod
    async def open(cls, settings: SenderSettings, host: str) -> Self:
        """Raises `NixlError` or `OSError`."""
        slots, agent, metadata = await asyncio.to_thread(_expose, settings)
        listener = MetadataListener(metadata)
        return cls(slots, agent, listener, host, await listener.listen(host, settings.rdma_listen_port))

    def handle(self, slot: Slot) -> RemoteTensorHandle:
        descriptor = Descriptor(
            address=self.slots.address + slot.offset,
            generation=slot.generation,
            key=slot.key,
            port=self._port,
            host=self._host,
        )
        return RemoteTensorHandle(transport=TRANSPORT, descriptor=descriptor.encode(), nbytes=slot.size)

    def collect(self) -> None:
        """Frees the slots that were read or have expired, and does so again for as long as any is leased."""
        if self._timer:
            self._timer.cancel()
        try:
            for notification in self._agent.notifications():
                if notification.isdigit() and len(notification) < 20:
                    self.slots.notified(int(notification))
        except NixlError as error:
            log.debug("%s", error)
        self.slots.expire()
        self._timer = asyncio.get_running_loop().call_later(POLL_SECS, self.collect) if self.slots else None

    async def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._listener.close()
        await asyncio.to_thread(self._agent.close)


def _expose(settings: SenderSettings) -> tuple[Slots, Agent, bytes]:
    agent = Agent(AGENT_NAME)
    slots = Slots(settings.rdma_pool_slots, settings.rdma_slot_bytes, settings.slot_ttl)
    agent.register(slots.memory)
    return slots, agent, agent.metadata()
