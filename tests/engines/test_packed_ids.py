from hypothesis import example, given
from hypothesis import strategies as st
from smg_grpc_proto.generated.vllm_engine_pb2 import GenerateRequest

from herder.core.prompt import pack_ids
from herder.engines.grpc.packed_ids import add_ids


@given(st.lists(st.integers(0, 2**28 - 1), min_size=1))
@example([2**bits - less for bits in range(28) for less in (0, 1)] * 10_000)
def test_the_message_is_the_one_that_the_library_makes(ids):
    request = GenerateRequest()

    add_ids(request.tokenized, "input_ids", pack_ids(ids))

    assert request.SerializeToString() == GenerateRequest(tokenized={"input_ids": ids}).SerializeToString()
