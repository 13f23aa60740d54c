from herder.settings.transport import TransportSettings
from herder.wire.descriptor import Descriptor
from herder.wire.nixl import NixlError
from herder.wire.tensors import Buffer


class Puller:
    def __init__(self, settings: TransportSettings) -> None:
        raise NixlError("pulling is not built yet")

    async def pull(self, descriptor: Descriptor, size: int) -> Buffer:
        raise NixlError("pulling is not built yet")

    def close(self) -> None:
        pass
