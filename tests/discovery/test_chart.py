import asyncio
import json
import ssl
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

from herder import GatewaySettings
from herder.settings.parse import parse_settings
from herder.settings.smg import SMG_FLAGS, SMG_SPELLINGS
from tests.cli.commands import PATIENCE, status_of
from tests.discovery.cluster import Namespace, program, send
from tests.discovery.fleets import until_fleet
from tests.ports import free_port
from tests.server.rig import eventually

pytestmark = pytest.mark.slow

CHART = Path(__file__).parents[2] / "deploy" / "helm" / "herder"
IMAGE = {"image": {"repository": "example.com/herder"}}
SELECTING = {"selector": {"app": "sim"}}
SECRETS = {"tlsSecret": "tls", "tenantKeysSecret": "tenants", "adminKeysSecret": "admins"}

# Each set of values, with settings that must come of it.
CASES = {
    "least": ({}, {"selector": ("app=sim",), "service_discovery_port": 8000, "host": "0.0.0.0"}),
    "split": (
        {
            "host": "::",
            "discovery": {
                "prefillSelector": {"role": "prefill", "example.com/build": 20260101},
                "decodeSelector": {"role": "decode", "canary": True},
                "encodeSelector": {"role": "encode"},
                "allNamespaces": True,
                "modelIdFrom": "label:model",
            },
            "extraArgs": ["--epd-disaggregation", "--max-payload-size", 100_000_000],
        },
        {
            "prefill_selector": ("example.com/build=20260101", "role=prefill"),
            "decode_selector": ("canary=true", "role=decode"),
            "encode_selector": ("role=encode",),
            "service_discovery_namespace": None,
            "model_id_from": "label:model",
            "max_payload_size": 100_000_000,
            "prometheus_host": "::",
        },
    ),
    "shared": (
        SECRETS
        | {
            "image": IMAGE["image"] | {"tag": 20260101, "pullSecrets": [{"name": "pull"}]},
            "replicas": 3,
            "processes": "auto",
            "service": {"type": "LoadBalancer", "port": 443, "annotations": {"a": "b"}},
            "secrets": {"HERDER_STATE_URL": {"name": "redis", "key": "url"}},
            "shutdown": {"delaySecs": 0, "gracePeriodSecs": 600},
            "extraArgs": ["--enable-trace"],
            "extraEnv": [{"name": "HERDER_LOG_JSON", "value": "true"}],
            "extraEnvFrom": [{"configMapRef": {"name": "more"}}],
            "podLabels": {"team": "platform"},
            "podAnnotations": {"prometheus.io/scrape": "false"},
            "nodeSelector": {"pool": "cpu"},
            "tolerations": [{"operator": "Exists"}],
        },
        {"processes": "auto", "shutdown_grace_period_secs": 600, "enable_trace": True},
    ),
    "file": (
        {
            "discovery": {"enabled": False},
            "serviceAccount": {"create": False, "name": "default"},
            "extraArgs": ["--discovery-provider=file", "--discovery-file=/workers/workers.json"],
            "extraVolumes": [{"name": "workers", "configMap": {"name": "workers"}}],
            "extraVolumeMounts": [{"name": "workers", "mountPath": "/workers"}],
        },
        {"discovery_provider": "file", "selector": ()},
    ),
}


def helm(*argv, values):
    command = [program("helm", "kubernetes-helm"), *map(str, argv), "--values", "-"]
    text = json.dumps(IMAGE | {"discovery": SELECTING} | values)
    return subprocess.run(command, input=text, capture_output=True, text=True, timeout=PATIENCE)


@pytest.fixture
def install(api, tmp_path):
    """Gives the template of the gateway's pods, as the API server has stored it."""

    def install(namespace, values, release="herder"):
        target = ("--namespace", namespace.name, "--kubeconfig", api.kubeconfig(tmp_path / "helm.kubeconfig"))
        done = helm("install", release, CHART, *target, values=values)
        assert done.returncode == 0, done.stderr
        (deployment,) = api.call("GET", f"/apis/apps/v1/namespaces/{namespace.name}/deployments")["items"]
        return deployment["spec"]["template"]

    return install


def settings_of(pod):
    command, *flags = pod["spec"]["containers"][0]["args"]
    assert command == "launch"
    return parse_settings(
        GatewaySettings,
        flags,
        prog="herder launch",
        description="",
        environ={},
        foreign=SMG_FLAGS,
        spellings=SMG_SPELLINGS,
        warn=pytest.fail,
    )


@pytest.mark.parametrize("case", CASES)
def test_the_api_server_takes_the_manifests_and_herder_their_flags(api, install, case):
    values, expected = CASES[case]
    namespace = Namespace(api, {"pod-security.kubernetes.io/enforce": "restricted"})

    pod = install(namespace, values, release=case.ljust(53, "x"))  # The longest name that Helm allows.

    api.call("POST", f"{namespace.path}/pods", pod | {"metadata": pod["metadata"] | {"name": "gateway"}})
    settings = settings_of(pod)
    assert {name: getattr(settings, name) for name in expected} == expected
    assert pod["spec"]["terminationGracePeriodSeconds"] > settings.shutdown_grace_period_secs
    assert pod["spec"]["automountServiceAccountToken"] == (settings.discovery_provider == "kubernetes")
    ports = {port["name"]: port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]}
    reached = set()
    for service in api.call("GET", f"{namespace.path}/services")["items"]:
        assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        reached |= {ports[port["targetPort"]] for port in service["spec"]["ports"]}
    assert reached == {settings.port, settings.prometheus_port}


def rights(api, namespace, token):
    review = {"spec": {"namespace": namespace.name}}
    path = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews"
    rules = api.call("POST", path, review, token=token)["status"]["resourceRules"]
    return {(resource, verb) for rule in rules for resource in rule["resources"] for verb in rule["verbs"]}


@pytest.mark.parametrize("scope", ["own", "another", "all", "none"])
async def test_the_chart_grants_enough_and_no_more(rig, api, namespace, install, enter_pod, watching, scope):
    another, selector = Namespace(api), {"test": namespace.name}
    discovery, watched = {
        "own": ({}, [namespace]),
        "another": ({"namespace": another.name}, [another]),
        "all": ({"allNamespaces": True}, [namespace, another]),
        "none": ({"enabled": False}, []),
    }[scope]
    workers = {place: await rig.worker("http") for place in (namespace, another)}
    for place, worker in workers.items():
        place.pod("engine", worker, selector)

    pod = install(namespace, {"discovery": discovery | {"selector": selector}})

    token, of_anyone = namespace.token_of(pod["spec"]["serviceAccountName"]), namespace.account("anyone")
    for place in workers:
        granted = rights(api, place, token) - rights(api, place, of_anyone)
        assert granted == ({("pods", "list"), ("pods", "watch")} if place in watched else set())
    enter_pod(token)
    settings = settings_of(pod)
    names = (
        "discovery_provider",
        "service_discovery",
        "selector",
        "service_discovery_namespace",
        "kubeconfig",
    )
    client = await watching(**{name: getattr(settings, name) for name in names})
    await until_fleet(client, *(workers[place] for place in watched))


@pytest.mark.parametrize("values", [{}, SECRETS | {"processes": 2}], ids=["least", "secrets"])
async def test_the_containers_command_passes_its_probes(
    rig, api, namespace, install, start, tmp_path, values
):
    ports = {name: free_port() for name in ("http", "metrics", "health")}
    pod = install(namespace, values | {"host": "127.0.0.1", "ports": ports})
    (container,) = pod["spec"]["containers"]
    issued = api.cluster.authority.issue_cert("127.0.0.1")
    secrets = {
        "tls": {"tls.crt": issued.cert_chain_pems[0].bytes(), "tls.key": issued.private_key_pem.bytes()},
        "tenants": {"keys": b"team:key-of-the-team\n"},
        "admins": {"keys": b"ops:Operations:admin:key-of-the-operator\n"},
    }
    mounts = {mount["name"]: tmp_path / mount["mountPath"].lstrip("/") for mount in container["volumeMounts"]}
    for volume in (volume for volume in pod["spec"]["volumes"] if "secret" in volume):
        mounts[volume["name"]].mkdir(parents=True)
        for name, data in secrets[volume["secret"]["secretName"]].items():
            (mounts[volume["name"]] / name).write_bytes(data)
    argv = [word.replace("=/", f"={tmp_path}/") for word in container["args"]]

    def probe(kind):
        request = container[f"{kind}Probe"]["httpGet"]
        return status_of(f"{request['scheme']}://127.0.0.1:{ports[request['port']]}{request['path']}")

    gateway = start(*argv, "--kubeconfig", api.kubeconfig(tmp_path / "config"))
    gateway.expect("listening on")
    assert [probe(kind) for kind in ("startup", "liveness", "readiness")] == [200, 200, 503]
    namespace.pod("engine", await rig.worker("http"))
    await eventually(lambda: asyncio.to_thread(lambda: probe("readiness") == 200))

    url = f"{'https' if values else 'http'}://127.0.0.1:{ports['http']}"
    context = ssl.create_default_context(cafile=api.cluster.authority_file)
    for path, key in (("/v1/models", "key-of-the-team"), ("/workers", "key-of-the-operator")):
        assert send("GET", url + path, None, key, context)[0] == 200
        assert send("GET", url + path, None, None, context)[0] == (401 if values else 200)
    gateway.process.terminate()
    assert await asyncio.to_thread(gateway.wait) == 0


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"image": {}}, "Set image.repository"),
        ({"discovery": {}}, "Set discovery.selector"),
        ({"discovery": SELECTING | {"namespace": "a", "allNamespaces": True}}, "not both"),
        ({"discovery": {"selector": "app=sim"}}, "selector"),
        ({"discovery": SELECTING | {"namespaces": "a"}}, "namespaces"),
        ({"replicaCount": 2}, "replicaCount"),
        ({"processes": "many"}, "processes"),
        ({"shutdown": {"gracePeriodSecs": "3m"}}, "gracePeriodSecs"),
        ({"secrets": {"HERDER_API_KEY": "a-key"}}, "the name and key of a Secret"),
        ({"serviceAccount": {"create": False}}, "serviceAccount.name is required"),
        ({"extraArgs": ["--shutdown-grace-period-secs=900"]}, "Set shutdown.gracePeriodSecs"),
        ({"extraArgs": ["--port", 8080]}, "Set ports.http"),
        ({"image": {"repository": "herder", "tag": 1.1}}, "tag"),
    ],
)
def test_bad_values_are_refused_with_their_cause(values, cause):
    done = helm("template", CHART, values=values)

    assert done.returncode != 0
    assert cause in done.stderr


def test_the_chart_has_the_version_of_the_package():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version("herder")
