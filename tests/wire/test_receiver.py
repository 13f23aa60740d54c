import struct

import pytest
from smg_grpc_proto.generated import vllm_engine_pb2 as pb

from herder.core.media import Span
from herder.settings.transport import TransportSettings
from herder.wire.receiver import TensorReceiver
from herder.wire.shm import TransferFailed
from herder.wire.tensors import BadTensor

PAD = 9


def integers(*values):
    return {"shape": [len(values)], "dtype": "int64", "inline": struct.pack(f"<{len(values)}q", *values)}


def spans(*pairs):
    return [{"offset": offset, "length": length} for offset, length in pairs]


async def receive(**changes):
    batch = {
        "pixel_values": {"shape": [3, 2], "dtype": "uint8", "inline": b"aabbcc"},
        "model_specific_tensors": {"rows": integers(1, 2), "shared": integers(5)},
        "flat_keys": {"pixel_values": "rows"},
        "batched_keys": ["rows"],
        "mm_placeholders": spans((5, 1), (0, 4)),
        "mm_hashes": ["late", "early"],
        "im_token_id": PAD,
    }
    ids = {"input_ids": [PAD, 1, PAD, PAD, 2, PAD]}
    return await TensorReceiver(TransportSettings()).receive(
        pb.GenerateRequest(tokenized=ids, mm_inputs=batch | changes)
    )


async def test_a_batch_is_taken_apart_in_prompt_order():
    items = await receive()

    assert [(each.modality, each.hash, each.encoder_input.data, each.ranges) for each in items] == [
        ("image", "early", b"bbcc", (Span(0, 1), Span(2, 2))),
        ("image", "late", b"aa", (Span(5, 1),)),
    ]
    assert [each.side_tensors["shared"].data for each in items] == [integers(5)["inline"]] * 2


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"mm_hashes": ["one"]}, "one hash"),
        ({"mm_placeholders": [], "mm_hashes": []}, "one hash"),
        ({"mm_placeholders": spans((5, 2), (0, 4))}, "past the prompt"),
        ({"mm_placeholders": spans((3, 3), (0, 4))}, "overlap"),
        ({"mm_placeholders": spans((4, 1), (0, 4))}, "no placeholder"),
        ({"pixel_values": None}, "no pixel_values"),
        ({"flat_keys": {}}, "no pixel_values"),
        ({"pixel_values": {"shape": [3, 2], "dtype": "uint8"}}, "no payload"),
        ({"pixel_values": {"shape": [3, 0], "dtype": "uint8", "inline": b""}}, "empty"),
        ({"pixel_values": {"shape": [], "dtype": "uint8", "inline": b"a"}}, "does not divide"),
        ({"pixel_values": {"shape": [3], "dtype": "uint8", "shm": {"nbytes": 2**60}}}, "not 3"),
        ({"pixel_values": {"shape": [3], "dtype": "uint8", "remote": {"nbytes": 2**60}}}, "not 3"),
        ({"model_specific_tensors": {}}, "No integer tensor"),
        ({"model_specific_tensors": {"rows": integers(1, 1)}}, "does not divide"),
        ({"model_specific_tensors": {"rows": integers(4, -1)}}, "does not divide"),
        ({"modality": 17}, "unknown modality"),
    ],
)
async def test_a_batch_that_contradicts_itself_is_refused(changes, complaint):
    with pytest.raises(BadTensor, match=complaint):
        await receive(**changes)


async def test_a_worker_without_a_puller_says_so():
    with pytest.raises(TransferFailed, match="not set up to pull"):
        await receive(
            pixel_values={"shape": [3], "dtype": "uint8", "remote": {"transport": "nixl", "nbytes": 3}}
        )
