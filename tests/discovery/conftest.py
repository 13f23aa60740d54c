import logging

import pytest

from herder.fleet.discovery import kubeconfig, watch
from tests.discovery.cluster import ApiServer, Cluster, Etcd, Namespace


@pytest.fixture(autouse=True)
def no_other_cluster(monkeypatch, tmp_path):
    """The tests must never reach the cluster that they run in, or their user's."""
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(kubeconfig, "SERVICE_ACCOUNT", tmp_path / "serviceaccount")


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(watch, "LAST_RETRY_SECS", 0.4)


@pytest.fixture(autouse=True)
def whole_log(caplog):
    caplog.set_level(logging.INFO, "herder")


@pytest.fixture(scope="session")
def api(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("cluster")) as etcd, ApiServer(Cluster(etcd)) as server:
        yield server


@pytest.fixture
def namespace(api):
    return Namespace(api)


@pytest.fixture
def watching(rig, api, namespace, tmp_path):
    """Starts a gateway that watches the test's namespace."""

    def start(*workers, **settings):
        defaults = {
            "service_discovery": True,
            "selector": ("app=sim",),
            "service_discovery_namespace": namespace.name,
            "kubeconfig": api.kubeconfig(tmp_path / "admin.kubeconfig"),
            "history_backend": "memory",
        }
        return rig.gateway(*workers, **defaults | settings)

    return start


@pytest.fixture
def enter_pod(api, monkeypatch):
    """Gives this process what the kubelet gives a container."""

    def enter(token):
        folder = kubeconfig.SERVICE_ACCOUNT
        folder.mkdir(exist_ok=True)
        (folder / "ca.crt").write_bytes(api.cluster.authority_file.read_bytes())
        (folder / "token.new").write_text(token)
        (folder / "token.new").replace(folder / "token")
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(api.port))

    return enter
