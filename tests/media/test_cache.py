from hypothesis import given
from hypothesis import strategies as st

from herder.core.media import Tensor
from herder.media.cache import CachedInput, MediaCache

MIB = 2**20


class Source:
    shape = (MIB,)
    conversions = 0

    def tensor(self, dtype):
        self.conversions += 1
        return Tensor(dtype, self.shape, bytes(MIB))


@given(st.lists(st.tuples(st.booleans(), st.sampled_from("abcdef"), st.integers(0, 30_000))))
def test_the_budget_always_holds(steps):
    cache = MediaCache(25_000)
    for is_item, key, size in steps:
        if is_item:
            cache.add_item(key, key, size)
        else:
            cache.add_tensor(key, "uint8", Tensor("uint8", (size,), bytes(size)))
        held = [tensor for key in "abcdef" if (tensor := cache.tensor(key, "uint8"))]
        assert sum(len(tensor.data) for tensor in held) <= cache.bytes <= 25_000


def test_tensors_give_way_to_items_and_old_items_to_new():
    cache = MediaCache(3 * MIB)
    cache.add_item("a", "A", MIB)
    CachedInput(Source(), "a", cache).tensor("uint8")
    assert cache.tensor("a", "uint8")
    cache.add_item("b", "B", MIB)
    CachedInput(Source(), "b", cache).tensor("uint8")
    assert (cache.tensor("a", "uint8"), cache.tensor("b", "uint8")) == (None, None)
    assert cache.item("a") == "A"
    cache.add_item("c", "C", MIB)
    assert [cache.item(key) for key in "abc"] == ["A", None, "C"]


def test_each_dtype_is_converted_once():
    source = Source()
    cached = CachedInput(source, "a", MediaCache(3 * MIB))
    dtypes = ["float16", "uint8", "float16", "uint8"]
    assert [cached.tensor(dtype).dtype for dtype in dtypes] == dtypes
    assert source.conversions == 2
