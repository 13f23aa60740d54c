"""Token ids as a protobuf field, without a step of Python for each."""

from typing import Any

import numpy as np
from google.protobuf.message import Message

from herder.core.prompt import TokenIds
from herder.engines.grpc.framing import field_head

FEW = 256
"""For fewer ids, calling NumPy costs more than treating them all as one long integer."""
MASKS = (0x00003FFF, 0x3FFF0000, 0x007F007F, 0x7F007F00)
FIRST_THREE_CONTINUE = 0x00808080
_EACH_WORD = sum(1 << 32 * place for place in range(FEW))
_LONG_MASKS = tuple(mask * _EACH_WORD for mask in MASKS)
_ALL_CONTINUE = FIRST_THREE_CONTINUE * _EACH_WORD


def ids_field(number: int, ids: TokenIds) -> bytes:
    """Each id becomes a varint of four bytes. That holds 28 bits, more than any vocabulary needs."""
    count = len(ids)
    if count < FEW:
        spread: int = _spread(int.from_bytes(ids, "little"), *_LONG_MASKS)
        varints = (spread | _ALL_CONTINUE >> 32 * (FEW - count)).to_bytes(4 * count, "little")
    else:
        varints = (_spread(np.frombuffer(ids, np.uint32), *MASKS) | FIRST_THREE_CONTINUE).tobytes()
    return field_head(number, 4 * count) + varints


def add_ids(message: Message, field: str, ids: TokenIds) -> None:
    message.MergeFromString(ids_field(message.DESCRIPTOR.fields_by_name[field].number, ids))


def _spread(words: Any, low_half: int, high_half: int, low_bytes: int, high_bytes: int) -> Any:
    """Puts seven bits of each word into each of its bytes."""
    halves = (words & low_half) | (words << 2 & high_half)
    return (halves & low_bytes) | (halves << 1 & high_bytes)
