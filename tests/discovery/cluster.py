"""A real Kubernetes API server on loopback. With no kubelet, the tests report the pods' status."""

import contextlib
import json
import shutil
import ssl
import subprocess
import urllib.error
import urllib.request
import uuid

import pytest
import trustme

from tests.cli.commands import PATIENCE, until
from tests.ports import free_port

ADMIN_TOKEN = "token-of-the-administrator"


def program(name, package):
    return shutil.which(name) or pytest.skip(f"{name} is not installed (conda-forge: {package})")


def send(method, url, body=None, token=None, context=None):
    """The status and the parsed body."""
    kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
    headers = {"content-type": kind} | ({"authorization": f"Bearer {token}"} if token else {})
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, headers, method=method)
    try:
        reply = urllib.request.urlopen(request, timeout=PATIENCE, context=context)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        text = reply.read().decode()
        return reply.status, json.loads(text) if text.startswith("{") else text


class Daemon:
    """It keeps its port across `stop` and `start`."""

    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *exception):
        self.stop()

    def start(self):
        log = self.folder / f"{self.port}.log"
        with log.open("w") as output:
            self.process = subprocess.Popen(self.command(), stdout=output, stderr=output, cwd=self.folder)

        def ready():
            assert self.process.poll() is None, log.read_text()[-4000:]
            with contextlib.suppress(OSError):
                return self.ready()

        until(ready, lambda: log.read_text()[-4000:])

    def stop(self):
        if self.process is not None:
            self.process.kill()  # Asked to end, an API server waits a minute for its watchers.
            self.process.wait(PATIENCE)
            self.process = None


class Etcd(Daemon):
    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def command(self):
        peer = f"http://127.0.0.1:{free_port()}"
        options = f"""--data-dir etcd --listen-client-urls {self.url} --advertise-client-urls {self.url}
            --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} --initial-cluster default={peer}"""
        return [program("etcd", "etcd"), *options.split()]

    def ready(self):
        return send("GET", f"{self.url}/health")[0] == 200

    def forget_history(self, before):
        status, reply = send("POST", f"{self.url}/v3/kv/compaction", {"revision": before, "physical": True})
        assert status == 200, reply


class Cluster:
    """What its API servers share."""

    def __init__(self, etcd):
        self.etcd = etcd
        self.folder = folder = etcd.folder
        self.authority = trustme.CA()
        self.authority_file = folder / "ca.crt"
        self.authority.cert_pem.write_to_path(self.authority_file)
        serving = self.authority.issue_cert("127.0.0.1", "kubernetes.test")
        serving.private_key_and_cert_chain_pem.write_to_path(folder / "serving.pem")
        trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.write_to_path(folder / "accounts.key")
        (folder / "tokens.csv").write_text(f"{ADMIN_TOKEN},admin,admin,system:masters\n")


class ApiServer(Daemon):
    def __init__(self, cluster, *flags):
        super().__init__(cluster.folder)
        self.cluster = cluster
        self.url = f"https://127.0.0.1:{self.port}"
        self._flags = flags
        self._context = ssl.create_default_context(cafile=cluster.authority_file)

    def command(self):
        options = f"""--etcd-servers {self.cluster.etcd.url} --secure-port {self.port}
            --bind-address 127.0.0.1 --advertise-address 127.0.0.1 --endpoint-reconciler-type none
            --tls-cert-file serving.pem --tls-private-key-file serving.pem --client-ca-file ca.crt
            --token-auth-file tokens.csv --authorization-mode RBAC --service-cluster-ip-range 10.0.0.0/16
            --service-account-key-file accounts.key --service-account-signing-key-file accounts.key
            --service-account-issuer https://localhost --disable-admission-plugins ServiceAccount"""
        return [program("kube-apiserver", "kubernetes-server"), *options.split(), *self._flags]

    def ready(self):
        return self.send("GET", "/readyz")[0] == 200

    def send(self, method, path, body=None, token=ADMIN_TOKEN):
        return send(method, self.url + path, body, token, self._context)

    def call(self, method, path, body=None, **options):
        status, reply = self.send(method, path, body, **options)
        assert status < 300, reply
        return reply

    def kubeconfig(self, path, user=None, **cluster):
        cluster = {"server": self.url, "certificate-authority": str(self.cluster.authority_file)} | cluster
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "local", "user": "herder"}}],
            "clusters": [{"name": "local", "cluster": cluster}],
            "users": [{"name": "herder", "user": user or {"token": ADMIN_TOKEN}}],
        }
        path.write_text(json.dumps(config))
        return str(path)


class Namespace:
    def __init__(self, api, labels=None):
        self.api = api
        self.name = f"test-{uuid.uuid4().hex[:12]}"
        self.path = f"/api/v1/namespaces/{self.name}"
        api.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.name, "labels": labels}})

    def pod(self, name, worker=None, labels=None, annotations=None, ready=True):
        """With a worker, the pod's annotation names its port."""
        ports = {"smg.ai/worker-ports": str(worker.port)} if worker else {}
        metadata = {
            "name": name,
            "labels": {"app": "sim"} if labels is None else labels,
            "annotations": ports | (annotations or {}),
        }
        # A pod on a node outlives its deletion by the grace period.
        spec = {"nodeName": "node", "containers": [{"name": "engine", "image": "engine"}]}
        self.api.call("POST", f"{self.path}/pods", {"metadata": metadata, "spec": spec})
        return self.set_ready(name, ready)

    def set_ready(self, name, ready):
        conditions = [{"type": "Ready", "status": str(ready)}]
        status = {"phase": "Running", "podIP": "127.0.0.1", "conditions": conditions}
        return self.api.call("PATCH", f"{self.path}/pods/{name}/status", {"status": status})

    def edit(self, name, **metadata):
        self.api.call("PATCH", f"{self.path}/pods/{name}", {"metadata": metadata})

    def delete(self, name, grace=0):
        return self.api.call("DELETE", f"{self.path}/pods/{name}?gracePeriodSeconds={grace}")

    def token_of(self, account):
        request = {"spec": {"expirationSeconds": 3600}}
        return self.api.call("POST", f"{self.path}/serviceaccounts/{account}/token", request)["status"][
            "token"
        ]

    def account(self, name):
        """The token of a new service account, which may do nothing."""
        self.api.call("POST", f"{self.path}/serviceaccounts", {"metadata": {"name": name}})
        return self.token_of(name)

    def grant(self, subject, verbs=("list", "watch")):
        rbac = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{self.name}"
        metadata = {"name": uuid.uuid4().hex}
        rule = {"apiGroups": [""], "resources": ["pods"], "verbs": verbs}
        self.api.call("POST", f"{rbac}/roles", {"metadata": metadata, "rules": [rule]})
        binding = {"metadata": metadata, "roleRef": {"kind": "Role", **metadata}, "subjects": [subject]}
        self.api.call("POST", f"{rbac}/rolebindings", binding)
