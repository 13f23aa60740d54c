"""Which pods are workers, and what their metadata says of them."""

import logging
import re
from collections.abc import Callable, Sequence

from msgspec import Struct, field

from herder.core.errors import SetupError
from herder.core.handoff import Role
from herder.fleet.discovery.findings import Found
from herder.fleet.spec import WorkerSpec
from herder.settings.gateway import GatewaySettings
from herder.settings.values import quoted

log = logging.getLogger(__name__)

WORKER_PORTS = "smg.ai/worker-ports"
BOOTSTRAP_PORT = "sglang.ai/bootstrap-port"

_NAME = r"[A-Za-z0-9](?:[\w.-]{0,61}[A-Za-z0-9])?"
_LABEL = re.compile(rf"((?:[a-z0-9.-]{{1,253}}/)?{_NAME})==?({_NAME}|)", re.ASCII)


class Metadata(Struct, rename="camel"):
    resource_version: str = ""
    uid: str = ""
    name: str = ""
    namespace: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)


class Condition(Struct):
    type: str = ""
    status: str = ""


class PodStatus(Struct):
    phase: str = ""
    ip: str = field(default="", name="podIP")
    conditions: list[Condition] = field(default_factory=list)


class Pod(Struct):
    metadata: Metadata
    status: PodStatus = field(default_factory=PodStatus)

    @property
    def serving(self) -> bool:
        """A deleted pod may stay ready through its grace period, which is its time to drain."""
        status = self.status
        ready = status.phase == "Running" and Condition("Ready", "True") in status.conditions
        return ready and bool(status.ip) and not self.metadata.deletion_timestamp


class PodReader:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self._model_of = _model_source(settings.model_id_from)
        self.selectors = _selectors(settings)

    def role_of(self, pod: Pod) -> Role | None:
        labels = pod.metadata.labels.items()
        return next((role for role, wanted in self.selectors.items() if wanted.items() <= labels), None)

    def workers(self, pod: Pod, role: Role) -> list[Found]:
        if not pod.serving or self.role_of(pod) != role:
            return []
        settings, meta, annotations = self._settings, pod.metadata, _Annotations(pod.metadata)
        ports = annotations.worker_ports() or [settings.service_discovery_port]
        bootstrap_ports = annotations.bootstrap_ports(len(ports)) if role in ("prefill", "encode") else []
        engine_ids = annotations.engine_ids(settings.kv_engine_id_annotation, len(ports))
        model = self._model_of(meta).strip()
        if settings.model_id_from and not model:
            annotations.warn(f"it has no {settings.model_id_from}, so its model keeps the engine's name")
        ip = pod.status.ip.lower()
        specs = [
            WorkerSpec(
                # With no scheme, both HTTP and gRPC are tried.
                url=f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}",
                worker_type=role,
                model_id=model or None,
                labels={"smg.ai/pod-name": meta.name, "smg.ai/pod-uid": meta.uid},
                bootstrap_port=bootstrap_ports[index] if bootstrap_ports else None,
                kv_connector=meta.annotations.get(settings.kv_connector_annotation, "").strip() or None,
                kv_engine_id=engine_ids[index] if engine_ids else None,
            )
            for index, port in enumerate(ports)
        ]
        return [Found(meta.uid, spec, meta.creation_timestamp or "", annotations.warnings) for spec in specs]


class _Annotations:
    """One that cannot be used counts as absent, with a warning."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self.warnings: tuple[str, ...] = ()

    def warn(self, problem: str) -> None:
        self.warnings += (f"Pod {self._metadata.namespace}/{self._metadata.name}: {problem}",)

    def worker_ports(self) -> list[int]:
        return list(dict.fromkeys(self._ports(WORKER_PORTS)))

    def bootstrap_ports(self, count: int) -> list[int]:
        ports = self._ports(BOOTSTRAP_PORT)
        if len(ports) not in (0, 1, count):
            self._ignore(BOOTSTRAP_PORT, f"one port, or one for each of {count} workers")
            return []
        return ports * count if len(ports) == 1 else ports

    def engine_ids(self, key: str, count: int) -> list[str]:
        ids = self._items(key)
        if ids and not len(set(ids)) == len(ids) == count:
            self._ignore(key, f"a distinct id for each of {count} workers")
            return []
        return ids

    def _ports(self, key: str) -> list[int]:
        items = self._items(key)
        if not all(re.fullmatch("[0-9]{1,5}", item) and 0 < int(item) < 65536 for item in items):
            self._ignore(key, "ports from 1 to 65535, with commas between them")
            return []
        return [int(item) for item in items]

    def _items(self, key: str) -> list[str]:
        return [item.strip() for item in self._metadata.annotations.get(key, "").split(",") if item.strip()]

    def _ignore(self, key: str, expected: str) -> None:
        self.warn(f"ignoring {key}={quoted(self._metadata.annotations[key])}; expected {expected}")


def _selectors(settings: GatewaySettings) -> dict[Role, dict[str, str]]:
    """A pod has the first role that it matches."""
    given: dict[Role, dict[str, str]] = {
        "encode": _labels("--encode-selector", settings.encode_selector),
        "prefill": _labels("--prefill-selector", settings.prefill_selector),
        "decode": _labels("--decode-selector", settings.decode_selector),
        "regular": _labels("--selector", settings.selector),
    }
    split = settings.pd_disaggregation or settings.epd_disaggregation
    if split and given.pop("regular"):
        log.warning("--selector has no effect under disaggregation; the roles' selectors choose the pods")
    if not any(given.values()):
        flags = "--prefill-selector and --decode-selector" if split else "--selector"
        raise SetupError(f"Kubernetes discovery needs {flags} KEY=VALUE")
    return {role: labels for role, labels in given.items() if labels}


def _labels(flag: str, words: Sequence[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for pair in " ".join(words).replace(",", " ").split():
        if not (match := _LABEL.fullmatch(pair)):
            raise SetupError(f"{flag} takes labels as KEY=VALUE, not {quoted(pair)}")
        if labels.setdefault(match[1], match[2]) != match[2]:
            raise SetupError(f"{flag} gives {match[1]} two values, and no pod can have both")
    return labels


def _model_source(text: str | None) -> Callable[[Metadata], str]:
    if text is None:
        return lambda metadata: ""
    kind, _, key = (part.strip() for part in text.partition(":"))
    match kind.lower(), bool(key):
        case "namespace", False:
            return lambda metadata: metadata.namespace
        case "label", True:
            return lambda metadata: metadata.labels.get(key, "")
        case "annotation", True:
            return lambda metadata: metadata.annotations.get(key, "")
    raise SetupError(f"--model-id-from takes namespace, label:KEY or annotation:KEY, not {quoted(text)}")
