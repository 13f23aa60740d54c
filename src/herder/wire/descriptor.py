"""What tells a worker where to pull a tensor from. A slot holds `generation | tensor | generation`."""

import ipaddress
import re
import struct
from typing import Self

from msgspec import Struct

from herder.wire.tensors import BadTensor

TRANSPORT = "nixl"
MAGIC = b"SMGRDMA1"
HEAD = struct.Struct("<8sQQqH")
STAMP = struct.Struct("<Q")
STAMP_BYTES = 2 * STAMP.size
EPOCH_SHIFT = 40
_INTERFACE = re.compile(r"(?=.{,15}\Z)([\w-]+(\.[\w-]+)*)?", re.ASCII)
"""`ipaddress` takes any text as the zone of an IPv6 address, and the socket module does not."""


class Descriptor(Struct, frozen=True, kw_only=True):
    address: int
    generation: int
    key: int
    port: int
    host: str

    @property
    def epoch(self) -> int:
        """A gateway's generations start at a random number, whose top bits tell it from its predecessor."""
        return self.generation >> EPOCH_SHIFT

    @property
    def notification(self) -> bytes:
        return b"%d" % self.key

    def encode(self) -> bytes:
        return HEAD.pack(MAGIC, self.address, self.generation, self.key, self.port) + self.host.encode()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        try:
            magic, address, generation, key, port = HEAD.unpack_from(data)
            host = data[HEAD.size :].decode()
            ipaddress.ip_address(host)
        except (struct.error, ValueError):
            magic = b""
        if magic != MAGIC or not generation or not port or not _INTERFACE.fullmatch(host.partition("%")[2]):
            raise BadTensor(f"A remote tensor's descriptor is not in the {MAGIC.decode()} format")
        return cls(address=address, generation=generation, key=key, port=port, host=host)
