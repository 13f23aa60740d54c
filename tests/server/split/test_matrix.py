"""Every API, streamed or not, on every topology and engine protocol.

The table is written from the engines' protocols, and not from Herder's capabilities, which it checks.
"""

from itertools import product

import pytest

from tests.media.samples import BLUE, png
from tests.server.split.apis import APIS, Answer
from tests.server.split.fleets import open_fleet

SAME = None
NO_HANDOFF = "cannot hand a KV cache"
NO_ENCODER = "cannot encode image"
NO_IMAGES = "take no image input"
STRANGERS = "cannot hand over to"

# Each cell is the answer of one plain worker, or a 400 with these words.
# fmt: off
TABLE = {
    #                         single  PD          EPD, for a request with an image
    "vllm-http":              (SAME,  SAME,       NO_ENCODER),
    "vllm-grpc":              (SAME,  SAME,       NO_ENCODER),
    "vllm-zmq":               (SAME,  SAME,       NO_ENCODER),
    "vllm-0.35-zmq":          (SAME,  SAME,       NO_ENCODER),
    "mooncake-grpc":          (SAME,  SAME,       NO_ENCODER),
    "sglang-http":            (SAME,  SAME,       NO_ENCODER),
    "sglang-grpc":            (SAME,  SAME,       NO_ENCODER),
    "tokenspeed-grpc":        (SAME,  SAME,       SAME),
    "tokenspeed-zmq":         (SAME,  NO_HANDOFF, NO_IMAGES),
    "trtllm-grpc":            (SAME,  NO_HANDOFF, NO_HANDOFF),
    "mlx-grpc":               (SAME,  NO_HANDOFF, NO_IMAGES),
}
MIXED_PAIRS = {
    "vllm-zmq+vllm-grpc":          SAME,
    "vllm-grpc+vllm-zmq":          SAME,
    "vllm-http+vllm-grpc":         SAME,
    "vllm-grpc+vllm-http":         SAME,
    "vllm-zmq+vllm-http":          SAME,
    "vllm-http+vllm-zmq":          SAME,
    "sglang-http+sglang-grpc":     SAME,
    "sglang-grpc+sglang-http":     SAME,
    "vllm-grpc+sglang-grpc":       STRANGERS,
    "sglang-http+vllm-http":       STRANGERS,
    "sglang-grpc+tokenspeed-grpc": STRANGERS,
}
# fmt: on

CELLS = list(product(APIS, (False, True)))
FLEETS = [(names, topology) for names in TABLE for topology in ("single", "pd", "epd")]
FLEETS += [(names, "pd") for names in MIXED_PAIRS]
IMAGE = png(BLUE, (64, 32))


def expectation(names, topology, image):
    single, split, encoded = TABLE.get(names) or (None, MIXED_PAIRS[names], None)
    # Text skips the encoders.
    return single if topology == "single" else encoded if image else split


def image_for(api, topology):
    return IMAGE if topology == "epd" and APIS[api].takes_images else None


async def ask_all(client, topology):
    """No two prompts start alike, so nothing is cached and the usage can be compared too."""
    return {
        (api, stream): await APIS[api].ask(client, f"{number} and {api}", stream, image_for(api, topology))
        for number, (api, stream) in enumerate(CELLS)
    }


@pytest.fixture(scope="module")
def references():
    return {}


@pytest.mark.slow
@pytest.mark.parametrize(("names", "topology"), FLEETS)
async def test_a_cell_gives_the_same_answer_or_names_what_is_lacking(
    rig, seeing, references, names, topology
):
    if topology not in references:
        plain = await open_fleet(rig, "vllm-grpc", "single", options=seeing)
        references[topology] = await ask_all(plain.client, topology)
        assert references[topology]["completions", False].text == plain["regular"].expected(
            "2 and completions", 16
        )
    fleet = await open_fleet(rig, names, topology, options=seeing)

    results = await ask_all(fleet.client, topology)

    served = images = 0
    for (api, stream), result in results.items():
        image = image_for(api, topology)
        if words := expectation(names, topology, image):
            runtime = "" if words == NO_IMAGES else fleet.workers[0].spec.runtime
            assert not isinstance(result, Answer), (api, stream)
            assert (result[0], words in result[1], runtime in result[1]) == (400, True, True), (api, result)
        else:
            assert result == references[topology][api, stream], (api, stream)
            served, images = served + 1, images + bool(image)
    await fleet.settled()
    fabric = fleet.fabric
    assert (fabric.moved, fabric.recomputed) == (served if topology != "single" else 0, 0)
    assert fabric.moved_embeddings == images
    assert len(fleet.calls("decode" if topology != "single" else "regular")) == served
