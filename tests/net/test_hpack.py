import pytest
from hypothesis import given
from hypothesis import strategies as st
from jh2._hazmat import Decoder, Encoder

from herder.net.hpack import EMPTY_TABLE, Blocks, literal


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
