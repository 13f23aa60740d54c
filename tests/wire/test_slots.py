import asyncio
import struct

import pytest

from herder.wire.metadata import MetadataListener, fetch_metadata
from herder.wire.nixl import NixlError
from herder.wire.slots import Slots


def content(slots, slot):
    return slots.memory[slot.offset : slot.offset + slot.size + 16]


def test_a_slot_is_stamped_at_both_ends_until_it_is_freed():
    slots = Slots(2, 24, ttl=3600)

    slot = slots.fill([b"ten", b"", memoryview(b"sor!!")])

    stamp = struct.pack("<Q", slot.generation)
    assert content(slots, slot) == stamp + b"tensor!!" + stamp
    slots.free(slot)
    assert content(slots, slot) == bytes(8) + b"tensor!!" + bytes(8)
    assert slots.fill([b"too large"]) is None


def test_a_slot_that_was_read_is_reused_first_and_an_abandoned_one_last():
    slots = Slots(3, 24, ttl=3600)
    abandoned, read = slots.fill([b"a"]), slots.fill([b"b"])
    slots.notified(read.key)
    for slot in abandoned, abandoned, read:
        slots.free(slot)

    again = [slots.fill([b"c"]) for _ in range(3)]

    assert [each.offset for each in again] == [read.offset, 48, abandoned.offset]
    assert [each.generation - read.generation for each in again] == [1, 2, 3]
    assert slots.fill([b"d"]) is None


@pytest.mark.parametrize(("ttl", "left"), [(0, 0), (3600, 1)])
def test_a_slot_expires(ttl, left):
    slots = Slots(1, 24, ttl)
    slots.fill([b"a"])

    slots.expire()

    assert len(slots) == left


async def test_the_listener_speaks_nixls_protocol_and_yields_a_taken_port():
    first, second = MetadataListener(b"first"), MetadataListener(b"second")
    port = await first.listen("127.0.0.1", 0)
    other_port = await second.listen("127.0.0.1", port)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    writer.write(b"\x10\0\0\0\0\0\0\0NIXLCOMM:LOADown" + b"\x0d\0\0\0\0\0\0\0NIXLCOMM:SEND")

    assert await reader.readexactly(26) == b"\x12\0\0\0\0\0\0\0NIXLCOMM:LOADfirst"
    assert await asyncio.to_thread(fetch_metadata, "127.0.0.1", other_port) == b"second"
    for listener in first, second:
        listener.close()
    assert await reader.read() == b""
    writer.close()


async def test_another_service_is_not_taken_for_a_listener():
    async def answer(reader, writer):
        await reader.read(21)
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        with pytest.raises(NixlError, match="no NIXL listener"):
            await asyncio.to_thread(fetch_metadata, *server.sockets[0].getsockname())
