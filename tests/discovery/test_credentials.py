import base64
import json
import os
import sys

import pytest
import trustme
import yaml

from tests.discovery.cluster import ADMIN_TOKEN
from tests.discovery.fleets import until_fleet, until_logged

pytestmark = pytest.mark.slow


@pytest.fixture
async def worker(rig, namespace):
    worker = await rig.worker("http")
    namespace.pod("engine", worker)
    return worker


def account(name):
    return {"kind": "ServiceAccount", "name": name}


def inline(blob):
    return base64.b64encode(blob.bytes()).decode()


async def test_a_service_accounts_token_is_read_again_when_it_rotates(
    namespace, worker, watching, enter_pod, caplog
):
    old, new = namespace.account("old"), namespace.account("new")
    namespace.grant(account("new"))
    enter_pod(old)
    client = await watching(kubeconfig=None)
    await until_logged(caplog, "Grant `list` and `watch` on pods")
    assert await client.workers() == []

    enter_pod(new)

    await until_fleet(client, worker)
    assert old not in caplog.text
    assert new not in caplog.text


@pytest.mark.parametrize("verb", ["list", "watch"])
async def test_both_verbs_are_needed(namespace, watching, enter_pod, caplog, verb):
    enter_pod(namespace.account("herder"))
    namespace.grant(account("herder"), [verb])

    await watching(kubeconfig=None)

    await until_logged(caplog, f"cannot {'watch' if verb == 'list' else 'list'} resource")


@pytest.mark.parametrize("form", ["inline", "files", "plugin"])
async def test_a_client_certificate(api, namespace, worker, watching, tmp_path, form):
    namespace.grant({"kind": "User", "name": "gateway"})
    issued = api.cluster.authority.issue_cert("gateway.test", common_name="gateway")
    certificate, key = issued.cert_chain_pems[0], issued.private_key_pem
    certificate.write_to_path(tmp_path / "client.crt")
    key.write_to_path(tmp_path / "client.key")
    status = {"clientCertificateData": certificate.bytes().decode(), "clientKeyData": key.bytes().decode()}
    users = {
        "inline": {"client-certificate-data": inline(certificate), "client-key-data": inline(key)},
        "files": {"client-certificate": "client.crt", "client-key": "client.key"},
        "plugin": plugin_printing(status),
    }
    authority = {
        "certificate-authority": None,
        "certificate-authority-data": inline(api.cluster.authority.cert_pem),
    }

    client = await watching(kubeconfig=api.kubeconfig(tmp_path / "config", users[form], **authority))

    await until_fleet(client, worker)


def plugin_printing(status):
    return {
        "exec": {
            "apiVersion": "client.authentication.k8s.io/v1",
            "command": sys.executable,
            "args": ["-c", "import os; print(os.environ['ISSUED'])"],
            "env": [{"name": "ISSUED", "value": json.dumps({"kind": "ExecCredential", "status": status})}],
        }
    }


@pytest.mark.parametrize(
    "user", [{"tokenFile": "token.txt"}, plugin_printing({"token": ADMIN_TOKEN})], ids=["file", "plugin"]
)
async def test_a_token(api, worker, watching, tmp_path, user):
    (tmp_path / "token.txt").write_text(f"{ADMIN_TOKEN}\r\n", encoding="utf-8-sig")

    await until_fleet(await watching(kubeconfig=api.kubeconfig(tmp_path / "config", user)), worker)


async def test_the_default_kubeconfig_as_powershell_saves_it(api, worker, watching, tmp_path):
    path = tmp_path / ".kube" / "config"
    path.parent.mkdir()
    api.kubeconfig(path)
    path.write_text(yaml.safe_dump(json.loads(path.read_text())), encoding="utf-16", newline="\r\n")

    await until_fleet(await watching(kubeconfig=None), worker)


async def test_in_a_list_of_kubeconfigs_the_first_to_define_a_name_wins(api, worker, watching, tmp_path):
    (tmp_path / "user").write_text(f"users:\n- name: herder\n  user: {{token: {ADMIN_TOKEN}}}\n")
    rest = api.kubeconfig(tmp_path / "rest", {"token": "outdated"})
    paths = os.pathsep.join([str(tmp_path / "absent"), str(tmp_path / "user"), rest])

    await until_fleet(await watching(kubeconfig=paths), worker)


async def test_a_wrong_token_is_reported_and_not_shown(api, watching, tmp_path, caplog):
    await watching(kubeconfig=api.kubeconfig(tmp_path / "config", {"token": "mistyped-token"}))

    await until_logged(caplog, "It refuses the credentials")
    assert "mistyped-token" not in caplog.text


@pytest.mark.parametrize(
    "doubt",
    [{"certificate-authority-data": inline(trustme.CA().cert_pem)}, {"tls-server-name": "another.test"}],
    ids=["authority", "name"],
)
async def test_the_servers_certificate_is_checked_unless_waived(
    api, worker, watching, tmp_path, caplog, doubt
):
    doubting = await watching(kubeconfig=api.kubeconfig(tmp_path / "doubting", **doubt))
    waived = doubt | {"insecure-skip-tls-verify": True}
    trusting = await watching(kubeconfig=api.kubeconfig(tmp_path / "trusting", **waived))

    await until_logged(caplog, "certificate verify failed")
    await until_fleet(trusting, worker)
    assert await doubting.workers() == []
