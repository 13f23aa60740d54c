"""HTTP/2's header compression (RFC 7541), for calls whose headers hardly differ."""

from operator import itemgetter

from jh2._hazmat import Decoder, HPACKError, OversizedHeaderListError

from herder.net.varint import varint

MAX_HEADER_BYTES = 2**20
EMPTY_TABLE = b"\x20"
"""Starts a connection's first block. No later setting of the server can then ask for a smaller table."""
NEVER_INDEXED = b"\x10"
KNOWN_BLOCK_BYTES = 1024
KNOWN_BLOCKS = 16

_name_and_value = itemgetter(0, 1)


class MalformedBlock(Exception):
    pass


def literal(name: bytes, value: bytes) -> bytes:
    """A field that uses no table, so its bytes can be kept and sent on any connection."""
    return b"".join((NEVER_INDEXED, _length(len(name)), name, _length(len(value)), value))


def _length(size: int) -> bytes:
    return size.to_bytes() if size < 0x7F else b"\x7f" + varint(size - 0x7F)


class Blocks(dict[bytes, dict[bytes, bytes]]):
    """Gives the fields of each block that a connection receives. They are shared, and must not be changed.

    Nearly every reply repeats the last one's blocks, which mean the same until the table changes.
    """

    def __init__(self) -> None:
        self._decoder = Decoder(MAX_HEADER_BYTES)

    def __missing__(self, block: bytes) -> dict[bytes, bytes]:
        try:
            fields = dict(map(_name_and_value, self._decoder.decode(block, raw=True)))
        except (HPACKError, OversizedHeaderListError) as error:
            raise MalformedBlock(str(error)) from None
        except BaseException as error:
            # jh2 panics at a block that stops inside a field. That is no `Exception`, and has no module.
            if type(error).__name__ == "PanicException":
                raise MalformedBlock("a header block is malformed") from None
            raise
        repeatable = len(block) <= KNOWN_BLOCK_BYTES and _leaves_table_alone(block)
        if not repeatable or len(self) >= KNOWN_BLOCKS:
            self.clear()
        if repeatable:
            self[block] = fields
        return fields


def _leaves_table_alone(block: bytes) -> bool:
    """Of a valid block. False also for one with a number of several bytes, which is not worth reading."""
    at = 0
    while at < len(block):
        first = block[at]
        at += 1
        if 0x80 < first < 0xFF:
            continue
        if first >= 0x20 or (name_index := first & 0x0F) == 0x0F:
            return False
        for _ in range(1 if name_index else 2):
            if (size := block[at] & 0x7F) == 0x7F:
                return False
            at += 1 + size
    return True
