import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from herder.core.media import Tensor
from herder.wire.descriptor import Descriptor
from herder.wire.tensors import WIDTHS, BadTensor, byte_size, checked, joined_shape, padded, rows, to_array


@pytest.mark.parametrize(
    ("dtype", "data", "values"),
    [
        ("float32", "0000803f 000020c0", [1, -2.5]),
        ("float16", "003c 00c1", [1, -2.5]),
        ("bfloat16", "803f 20c0", [1, -2.5]),
        ("uint8", "01 ff", [1, 255]),
        ("uint32", "01000000 ffffffff", [1, 2**32 - 1]),
        ("int64", "0100000000000000 feffffffffffffff", [1, -2]),
    ],
)
def test_every_dtype_is_little_endian(dtype, data, values):
    assert to_array(checked(dtype, [1, 2], bytes.fromhex(data))).tolist() == [values]


@pytest.mark.parametrize(
    ("dtype", "shape", "size", "complaint"),
    [
        ("int32", [1], 4, "dtype 'int32'"),
        ("float32", [2, 3], 23, "23 bytes, not 24"),
        ("bfloat16", [2], 8, "8 bytes, not 4"),
        ("uint8", [], 0, "0 bytes, not 1"),
        ("uint8", [0], 1, "1 bytes, not 0"),
        ("uint8", [-1, -1], 1, "negative"),
        ("float32", [2**31, 2**31], 0, "over"),
        ("uint8", [0, 2**32 - 1, 2**32 - 1], 0, "over"),
        ("uint8", [1] * 9, 1, "9 dimensions"),
    ],
)
def test_a_description_that_does_not_fit_is_refused(dtype, shape, size, complaint):
    with pytest.raises(BadTensor, match=complaint):
        checked(dtype, shape, bytes(size))


def test_empty_tensors_and_scalars_are_tensors():
    assert to_array(checked("bfloat16", [0, 3], b"")).shape == (0, 3)
    assert to_array(checked("uint8", [], b"\7")) == 7


SHAPES = st.lists(st.tuples(*[st.integers(0, 3)] * 3), min_size=1, max_size=3)


@given(st.sampled_from(sorted(WIDTHS)), SHAPES)
def test_joining_and_slicing_gives_each_tensor_back_with_zeros_around(dtype, shapes):
    chance = np.random.default_rng(0)
    tensors = [
        Tensor(dtype, shape, chance.integers(1, 60, byte_size(dtype, shape), np.uint8).tobytes())
        for shape in shapes
    ]
    shape = joined_shape(shapes)

    whole = checked(dtype, shape, b"".join(padded(each, shape[1:]).data for each in tensors))

    start = 0
    for each in tensors:
        part = to_array(rows(whole, start, start := start + each.shape[0]))
        assert np.array_equal(part[tuple(map(slice, each.shape))], to_array(each))
        assert np.count_nonzero(part) == np.prod(each.shape)


ENCODED = b"SMGRDMA1" + bytes.fromhex("0010000000000000 0200000000000000 fdffffffffffffff 5348") + b"10.0.0.7"


def test_the_descriptor_is_smgs():
    descriptor = Descriptor(address=4096, generation=2, key=-3, port=18515, host="10.0.0.7")

    assert (descriptor.encode(), Descriptor.decode(ENCODED)) == (ENCODED, descriptor)
    assert descriptor.notification == b"-3"


@pytest.mark.parametrize(
    "data",
    [
        b"",
        ENCODED[:34],
        ENCODED[8:],
        ENCODED + b"\xff",
        ENCODED[:34] + b"a.name",
        ENCODED.replace(b"\2", b"\0"),
    ],
)
def test_any_other_descriptor_is_refused(data):
    with pytest.raises(BadTensor, match="SMGRDMA1"):
        Descriptor.decode(data)
