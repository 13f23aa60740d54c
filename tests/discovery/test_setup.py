"""What waiting cannot mend stops the start, with its cause."""

import json
import os
import sys

import pytest

from herder import SetupError
from tests.ports import free_port

KUBERNETES = {"service_discovery": True, "selector": ("app=sim",)}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"service_discovery": True}, "needs --selector KEY=VALUE"),
        (KUBERNETES | {"pd_disaggregation": True}, "needs --prefill-selector and --decode-selector"),
        (KUBERNETES | {"selector": ("app",)}, "--selector takes labels as KEY=VALUE, not 'app'"),
        (KUBERNETES | {"decode_selector": ("app!=x",)}, "--decode-selector takes labels"),
        (KUBERNETES | {"selector": ("app=a,app=b",)}, "gives app two values"),
        (KUBERNETES | {"model_id_from": "label"}, "--model-id-from takes"),
        (KUBERNETES | {"service_discovery_namespace": "a,b"}, "one namespace's name"),
        (KUBERNETES | {"kubeconfig": "absent.yaml"}, "absent.yaml: No such file"),
        (KUBERNETES, "this is no pod, and .*config does not exist"),
        (KUBERNETES | {"discovery_provider": "file"}, "not both"),
        ({"discovery_provider": "file"}, "need each other"),
        ({"discovery_file": "workers.json"}, "need each other"),
    ],
)
async def test_bad_settings(rig, settings, cause):
    with pytest.raises(SetupError, match=cause):
        await rig.gateway(**settings)


async def test_a_pod_with_no_token(rig, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")

    with pytest.raises(SetupError, match="automountServiceAccountToken"):
        await rig.gateway(**KUBERNETES)


def kubeconfig(user=None, cluster=None, **changes):
    cluster = {"server": f"https://127.0.0.1:{free_port()}"} | (cluster or {})
    config = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "k", "user": "u"}}],
        "clusters": [{"name": "k", "cluster": cluster}],
        "users": [{"name": "u", "user": user or {"token": "SECRET"}}],
    }
    return json.dumps(config | changes)


def plugin(*command):
    return {"exec": {"apiVersion": "v1", "command": command[0], "args": command[1:]}}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no current-context"),
        ("users:\n- user: {token: SECRET\n", "not valid.*line"),
        (kubeconfig(clusters=None), "no cluster named 'k'"),
        (kubeconfig(cluster={"server": "127.0.0.1:6443"}), "server"),
        (kubeconfig(cluster={"server": "https://127.0.0.1:port"}), "server"),
        (kubeconfig(cluster={"proxy-url": "socks5://127.0.0.1:1080"}), "proxy-url"),
        (kubeconfig(cluster={"certificate-authority-data": "DATA+OMITTED"}), "certificate-authority"),
        (kubeconfig(cluster={"certificate-authority-data": "/w=="}), "certificate-authority"),
        (kubeconfig(cluster={"certificate-authority": "absent.crt"}), "absent.crt: No such file"),
        (kubeconfig(cluster={"certificate-authority": os.devnull}), "holds no PEM certificate"),
        (kubeconfig({"client-certificate-data": "REDACTED"}), "client-certificate"),
        (kubeconfig({"token": "SECRET\nSECRET"}), "not one line"),
        (kubeconfig({"auth-provider": {"name": "oidc"}}), "uses `auth-provider`"),
        (kubeconfig(plugin("./absent-plugin")), "absent-plugin: No such file"),
        (kubeconfig(plugin(sys.executable, "-c", "exit('log in first')")), "status 1: log in first"),
        (kubeconfig(plugin(sys.executable, "-c", "print('SECRET')")), "printed no ExecCredential"),
        (kubeconfig(plugin(sys.executable, "-c", """print('{"status": {}}')""")), "neither a token nor"),
    ],
    ids=lambda value: "" if "{" in value else value,
)
async def test_a_bad_kubeconfig_is_named_and_its_keys_are_not(rig, tmp_path, text, cause):
    (tmp_path / "config").write_text(text)

    with pytest.raises(SetupError, match=cause) as raised:
        await rig.gateway(**KUBERNETES, kubeconfig=str(tmp_path / "config"))

    assert "SECRET" not in str(raised.value)
