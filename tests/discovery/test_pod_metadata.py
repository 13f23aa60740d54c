import msgspec
import pytest

from herder import GatewaySettings
from herder.fleet.discovery.pods import Pod, PodReader

READY = {"phase": "Running", "podIP": "10.0.0.7", "conditions": [{"type": "Ready", "status": "True"}]}
TWO_PORTS = {"smg.ai/worker-ports": "8000,8001"}


def workers(annotations=None, status=None, **settings):
    metadata = {"name": "p", "namespace": "team", "labels": {"role": "p"}, "annotations": annotations or {}}
    pod = msgspec.convert({"metadata": metadata, "status": READY | (status or {})}, Pod)
    return PodReader(GatewaySettings(prefill_selector=("role=p",), **settings)).workers(pod, "prefill")


@pytest.mark.parametrize(
    "status",
    [{"phase": "Failed"}, {"podIP": ""}, {"conditions": [{"type": "Ready", "status": "Unknown"}]}],
)
def test_a_pod_that_cannot_serve_is_no_worker(status):
    assert (len(workers()), workers(status=status)) == (1, [])


def test_an_ipv6_address_gets_brackets():
    assert [found.spec.url for found in workers(status={"podIP": "FD00::7"})] == ["[fd00::7]:80"]


@pytest.mark.parametrize("ports", ["8000,8001", " 8000 , 8001,\n", "8000,8001,8000"])
def test_ports_as_people_type_them(ports):
    found = workers({"smg.ai/worker-ports": ports, "sglang.ai/bootstrap-port": "9000"})

    assert [(each.spec.url, each.spec.bootstrap_port, each.warnings) for each in found] == [
        ("10.0.0.7:8000", 9000, ()),
        ("10.0.0.7:8001", 9000, ()),
    ]


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("smg.ai/worker-ports", "8000,65536"),
        ("smg.ai/worker-ports", "http"),
        ("sglang.ai/bootstrap-port", "9000,9001,9002"),
        ("sglang.ai/bootstrap-port", "-1"),
        ("smg.ai/kv-engine-id", "one"),
        ("smg.ai/kv-engine-id", "same,same"),
    ],
)
def test_a_bad_annotation_counts_as_absent_and_is_named(key, value):
    found = workers(TWO_PORTS | {key: value})

    assert [each.spec for each in found] == [each.spec for each in workers(TWO_PORTS | {key: ""})]
    (warning,) = found[0].warnings
    assert warning.startswith(f"Pod team/p: ignoring {key}=")


def test_the_kv_annotations_can_have_other_names():
    names = {"kv_connector_annotation": "our/connector", "kv_engine_id_annotation": "our/id"}

    (found,) = workers({"our/connector": "NixlConnector", "our/id": "e1"}, **names)

    assert (found.spec.kv_connector, found.spec.kv_engine_id) == ("NixlConnector", "e1")


@pytest.mark.parametrize(
    ("source", "model"),
    [("namespace", "team"), ("Label:role", "p"), ("annotation:our/model", "org/m"), ("label:absent", None)],
)
def test_the_sources_of_a_models_name(source, model):
    (found,) = workers({"our/model": "org/m\n"}, model_id_from=source)

    assert (found.spec.model_id, bool(found.warnings)) == (model, model is None)
