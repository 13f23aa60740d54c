import pytest

from herder.core.errors import SetupError
from herder.core.metrics import Metrics
from herder.settings.parse import parse_settings
from herder.settings.transport import SenderSettings, TransportSettings
from herder.wire.paths import Recipient, choose_path
from herder.wire.sender import TensorSender

HERE = "boot:1"
ABLE = {"shm_namespace_id": HERE, "pulls": True}
FLAG = "--multimodal-tensor-transport"


def settings_from(flags, variables):
    return parse_settings(SenderSettings, flags, prog="", description="", environ=variables)


@pytest.mark.parametrize(
    ("worker", "flag", "variables", "path"),
    [
        (None, None, {}, "inline"),
        (None, None, {"SMG_TOKENSPEED_MM_TENSOR_TRANSPORT": "shm"}, "shm"),
        (
            None,
            None,
            {"SMG_TOKENSPEED_MM_TENSOR_TRANSPORT": "shm", "SMG_MM_TENSOR_TRANSPORT": " RDMA "},
            "remote",
        ),
        (None, None, {"SMG_TOKENSPEED_MM_TENSOR_TRANSPORT": "shm", "SMG_MM_TENSOR_TRANSPORT": ""}, "shm"),
        (None, None, {"SMG_MM_TENSOR_TRANSPORT": "rdma", "HERDER_MULTIMODAL_TENSOR_TRANSPORT": "shm"}, "shm"),
        (None, "shm", {"SMG_MM_TENSOR_TRANSPORT": "rdma"}, "shm"),
        ("rdma", "shm", {}, "remote"),
        (None, None, {"SMG_MM_PIXEL_RDMA": "on"}, "remote"),
        (None, None, {"SMG_MM_PIXEL_RDMA": "0"}, "inline"),
        (None, None, {"SMG_MM_PIXEL_RDMA": "1", "SMG_MM_TENSOR_TRANSPORT": "inline"}, "inline"),
        (None, "inline", {"SMG_MM_PIXEL_RDMA": "1"}, "inline"),
        ("inline", "rdma", {"SMG_MM_PIXEL_RDMA": "1"}, "inline"),
    ],
)
def test_the_worker_then_the_flag_then_the_environment(worker, flag, variables, path):
    settings = settings_from([FLAG, flag] if flag else [], variables | {"SMG_RDMA_LISTEN_IP": "127.0.0.1"})

    assert choose_path(settings, HERE, Recipient(mode=worker, **ABLE), 2**20, True) == (path, None)
    if not worker and not flag:
        assert TransportSettings.from_variables(variables).wants_rdma == (path == "remote")


@pytest.mark.parametrize(
    ("mode", "worker", "size", "encoder_input", "choice"),
    [
        ("shm", {}, 65_535, True, ("inline", None)),
        ("shm", {}, 65_536, False, ("shm", None)),
        ("shm", {"shm_min_bytes": 0}, 1, True, ("shm", None)),
        ("shm", {"shm_min_bytes": 0}, 0, True, ("inline", None)),
        ("shm", {"shm_namespace_id": "boot:2"}, 2**20, True, ("inline", "shm_not_shared")),
        ("shm", {"shm_namespace_id": ""}, 2**20, True, ("inline", "shm_not_shared")),
        ("auto", {}, 2**20, True, ("shm", None)),
        ("auto", {"shm_namespace_id": "boot:2"}, 2**20, True, ("remote", None)),
        ("auto", {"shm_namespace_id": "boot:2"}, 2**20, False, ("inline", None)),
        ("auto", {"shm_namespace_id": "boot:2", "pulls": False}, 2**20, True, ("inline", None)),
        ("rdma", {}, 1, True, ("remote", None)),
        ("rdma", {}, 2**20, False, ("inline", None)),
        ("rdma", {}, 2**25 - 16, True, ("remote", None)),
        ("rdma", {}, 2**25 - 15, True, ("inline", "over_slot_size")),
        ("rdma", {"pulls": False}, 2**20, True, ("inline", "worker_cannot_pull")),
    ],
)
def test_a_path_is_limited_by_what_both_ends_can_do(mode, worker, size, encoder_input, choice):
    settings = SenderSettings(multimodal_tensor_transport=mode, rdma_listen_ip="127.0.0.1")

    assert choose_path(settings, HERE, Recipient(**ABLE | worker), size, encoder_input) == choice


def test_what_the_gateway_lacks_counts_too():
    assert (
        choose_path(SenderSettings(), HERE, Recipient(mode="rdma", **ABLE), 9, True).fallback
        == "no_listen_ip"
    )
    assert choose_path(SenderSettings(), "", Recipient(mode="shm"), 2**20, True).path == "inline"


@pytest.mark.parametrize(("given", "ttl"), [(None, 210), (180, 210), (181, 181)])
def test_a_slot_outlives_a_workers_wait_and_read(given, ttl):
    assert SenderSettings(rdma_slot_ttl_s=given).slot_ttl == ttl


def test_a_bad_variable_is_named():
    with pytest.raises(SetupError, match="SMG_MM_TENSOR_TRANSPORT"):
        settings_from([], {"SMG_MM_TENSOR_TRANSPORT": "pigeon"})


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "gateway"])
async def test_the_listen_ip_must_be_one_that_a_worker_can_dial(host):
    with pytest.raises(SetupError, match="--rdma-listen-ip"):
        await TensorSender(SenderSettings(rdma_listen_ip=host), Metrics()).start()
