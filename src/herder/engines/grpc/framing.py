"""Frames protobuf fields around a tensor, which the library would copy twice with the interpreter locked."""

from collections.abc import Sequence
from functools import lru_cache

from google.protobuf.message import Message
from smg_grpc_proto.generated.common_pb2 import RemoteTensorHandle, ShmHandle

from herder.net.varint import varint
from herder.wire.shipment import Outgoing, Payload
from herder.wire.tensors import Buffer

LENGTH_DELIMITED = 2


def field(number: int, pieces: Sequence[Buffer]) -> list[Buffer]:
    return [field_head(number, sum(map(len, pieces))), *pieces]


@lru_cache(maxsize=1024)
def field_head(number: int, size: int) -> bytes:
    return varint(number << 3 | LENGTH_DELIMITED) + varint(size)


def map_entry(number: int, key: str, value: Sequence[Buffer]) -> list[Buffer]:
    return field(number, field(1, [key.encode()]) + field(2, value))


def tensor_data(
    kind: type[Message], tensor: Outgoing, payload: Payload, inline: str = "inline"
) -> list[Buffer]:
    """`kind` is an engine's `TensorData`: they name their fields alike, but number them differently."""
    head = {"shape": tensor.shape, "dtype": tensor.dtype}
    if isinstance(payload, ShmHandle | RemoteTensorHandle):
        reference = {"shm" if isinstance(payload, ShmHandle) else "remote": payload}
        return [kind(**head, **reference).SerializeToString()]
    return [kind(**head).SerializeToString(), *field(kind.DESCRIPTOR.fields_by_name[inline].number, payload)]
