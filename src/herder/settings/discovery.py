"""The settings of worker discovery."""

from dataclasses import dataclass
from typing import Literal

from herder.settings.schema import setting


@dataclass(frozen=True, kw_only=True)
class DiscoverySettings:
    """Discovery"""

    discovery_provider: Literal["kubernetes", "file"] | None = setting(
        None, "Keep workers in step with the pods of a cluster, or with a file."
    )
    service_discovery: bool = setting(False, "The same as --discovery-provider kubernetes.")
    selector: tuple[str, ...] = setting((), "KEY=VALUE: pods with all these labels are workers.")
    prefill_selector: tuple[str, ...] = setting((), "The same for prefill workers.")
    decode_selector: tuple[str, ...] = setting((), "The same for decode workers.")
    encode_selector: tuple[str, ...] = setting((), "The same for encoders.")
    service_discovery_port: int = setting(
        80, "The worker's port in a pod with no smg.ai/worker-ports annotation.", minimum=1, maximum=65535
    )
    service_discovery_namespace: str | None = setting(None, "The namespace to watch; all by default.")
    model_id_from: str | None = setting(
        None, "Name each pod's model after its `namespace`, its `label:KEY` or its `annotation:KEY`."
    )
    kv_connector_annotation: str = setting("smg.ai/kv-connector", "Names a pod's KV connector.")
    kv_engine_id_annotation: str = setting("smg.ai/kv-engine-id", "Lists a pod's KV engine ids, one a port.")
    kubeconfig: str | None = setting(
        None,
        "How to reach the cluster; by default the pod's service account, or else ~/.kube/config.",
        variables=("KUBECONFIG",),
    )
    discovery_file: str | None = setting(None, "The JSON list of workers. It may be created later.")
    discovery_check_interval_secs: float = setting(
        30, "Seconds between reads of that file while it looks unchanged.", minimum=0.01
    )
