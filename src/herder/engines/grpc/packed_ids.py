"""Puts token ids into a protobuf message without a step of Python for each."""

import numpy as np
from google.protobuf.message import Message

from herder.core.prompt import TokenIds
from herder.engines.grpc.framing import LENGTH_DELIMITED

FIRST_THREE_CONTINUE = 0x00808080
FEW = 256
"""For fewer ids, calling NumPy costs more than it saves."""


def add_ids(message: Message, field: str, ids: TokenIds) -> None:
    """`extend` takes 150 ns an id. Here each becomes a varint of four bytes, which the library then parses.

    That holds 28 bits, more than any vocabulary needs.
    """
    if len(ids) < FEW:
        getattr(message, field).extend(ids)
        return
    values = np.frombuffer(ids, np.uint32)
    spread = (values & 0x3FFF) | (values << 2 & 0x3FFF0000)
    varints = (spread & 0x007F007F) | (spread << 1 & 0x7F007F00) | FIRST_THREE_CONTINUE
    size = 4 * len(ids)
    tag = message.DESCRIPTOR.fields_by_name[field].number << 3 | LENGTH_DELIMITED
    head = bytes([tag, *(size >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)), size >> 28])
    message.MergeFromString(head + varints.astype("<u4", copy=False).tobytes())
