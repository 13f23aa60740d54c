import pytest
from hypothesis import given
from hypothesis import strategies as st
from jh2._hazmat import Decoder, Encoder

from herder.net.hpack import EMPTY_TABLE, KNOWN_BLOCKS, Blocks, literal


@pytest.mark.parametrize("size", [0, 126, 127, 128, 254, 255, 256, 16_510, 16_511, 100_000])
def test_a_literal_of_any_length_is_read_back(size):
    block = EMPTY_TABLE + literal(b"name", b"v" * size) + literal(b"n" * (size + 1), b"value")

    fields = [field[:2] for field in Decoder(2**20).decode(block, raw=True)]

    assert fields == [(b"name", b"v" * size), (b"n" * (size + 1), b"value")]


@given(st.lists(st.dictionaries(st.sampled_from([b"a", b"b"]), st.sampled_from([b"1", b"2", b"3" * 2000]))))
def test_a_repeated_block_is_read_by_the_table_as_it_is_now(replies):
    encoder, blocks = Encoder(), Blocks()

    for fields in replies:
        for _ in range(2):
            assert blocks[encoder.encode([(*field, False) for field in fields.items()])] == fields


FIELDS = st.tuples(
    st.sampled_from([b"a", b"content-type", b":status", b"@" * 200]),
    st.sampled_from([b"", b"@", b"200", b"3" * 2000]),
    st.booleans(),
)


@given(st.lists(st.tuples(st.lists(FIELDS, max_size=3), st.booleans()), max_size=30))
def test_fields_that_are_never_indexed_may_stand_among_the_others(replies):
    encoder, blocks = Encoder(), Blocks()

    for fields, huffman in replies * 2:
        assert blocks[encoder.encode(fields, huffman)] == {name: value for name, value, _ in fields}
        assert len(blocks) <= KNOWN_BLOCKS


def test_the_trailers_of_grpcio_are_decoded_once():
    blocks = Blocks()
    blocks[b"\x40\x0bgrpc-status\x010"]
    head, trailers = b"\x88", b"\xbe\x00\x0cgrpc-message\x00"

    first = blocks[head], blocks[trailers]

    assert first == ({b":status": b"200"}, {b"grpc-status": b"0", b"grpc-message": b""})
    assert blocks[head] is first[0]
    assert blocks[trailers] is first[1]


def test_a_block_that_adds_to_the_table_does_so_each_time():
    blocks, adding = Blocks(), b"\x00\x01a\x00\x40\x01b\x01c"

    blocks[adding], blocks[adding]

    assert blocks[b"\xbf"] == {b"b": b"c"}
