"""Finds the cluster, and who Herder is there: from kubeconfig files, or from the pod's service account."""

import os
from pathlib import Path
from typing import Any

import msgspec
import yaml

from herder.core.errors import SetupError
from herder.core.paths import user_path
from herder.fleet.discovery.credentials import Access, Cluster, User
from herder.settings.config_file import compose_yaml, read_text

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
PATH_FIELDS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
UNSUPPORTED = ("auth-provider", "username", "as", "as-groups", "as-uid")


class _Entry(msgspec.Struct):
    name: str
    cluster: dict[str, Any] | None = None
    context: dict[str, Any] | None = None
    user: dict[str, Any] | None = None


class _File(msgspec.Struct, rename="kebab"):
    current_context: str | None = None
    clusters: list[_Entry] | None = None
    contexts: list[_Entry] | None = None
    users: list[_Entry] | None = None


def find_access(kubeconfig: str | None) -> Access:
    if kubeconfig:
        paths = [user_path(path) for path in kubeconfig.split(os.pathsep) if path]
        # As for kubectl, a list may name files that do not exist.
        return _from_files([path for path in paths if path.exists()] or paths)
    if host := os.environ.get("KUBERNETES_SERVICE_HOST"):
        return _in_pod(host, os.environ.get("KUBERNETES_SERVICE_PORT", "443"))
    if (default := user_path("~/.kube/config")).exists():
        return _from_files([default])
    raise SetupError(
        f"Kubernetes discovery has no credentials: this is no pod, and {default} does not exist. "
        "--kubeconfig names another file"
    )


def _in_pod(host: str, port: str) -> Access:
    token = SERVICE_ACCOUNT / "token"
    if not token.exists():
        raise SetupError(
            f"Kubernetes discovery has no credentials: {token} does not exist. "
            "The pod needs automountServiceAccountToken: true"
        )
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    cluster = Cluster(server, certificate_authority=str(SERVICE_ACCOUNT / "ca.crt"))
    return Access(cluster, User(token_file=str(token)))


def _from_files(paths: list[Path]) -> Access:
    """The first file that defines a name wins."""
    files = [(path.absolute().parent, _parse(path)) for path in paths]
    shown = os.pathsep.join(map(str, paths))

    def named(kind: str, name: object) -> dict[str, Any]:
        for folder, file in files:
            for entry in getattr(file, f"{kind}s") or ():
                if entry.name == name:
                    return _anchored(getattr(entry, kind) or {}, folder)
        raise SetupError(f"The kubeconfig {shown} has no {kind} named {name!r}")

    current = next((file.current_context for _, file in files if file.current_context), None)
    if not current:
        raise SetupError(f"The kubeconfig {shown} has no current-context")
    context = named("context", current)
    cluster = named("cluster", context.get("cluster"))
    user = named("user", context["user"]) if context.get("user") else {}
    for key in UNSUPPORTED:
        if user.get(key):
            raise SetupError(f"The kubeconfig {shown} uses `{key}`; give a token, a certificate or `exec`")
    try:
        return msgspec.convert({"cluster": cluster, "user": user}, Access)
    except msgspec.ValidationError as error:
        raise SetupError(f"The kubeconfig {shown} is not valid: {error}") from None


def _parse(path: Path) -> _File:
    text = read_text(str(path))
    try:
        compose_yaml(text)  # Its errors quote none of the text, which holds keys.
        return msgspec.convert(yaml.safe_load(text) or {}, _File)
    except (ValueError, msgspec.ValidationError) as error:
        raise SetupError(f"The kubeconfig {path} is not valid: {error}") from None
    except (yaml.YAMLError, RecursionError):
        raise SetupError(f"The kubeconfig {path} is not plain YAML") from None


def _anchored(fields: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Relative paths start at the file's folder. A bare command is looked up on PATH."""
    fields = fields | {key: str(folder / str(fields[key])) for key in PATH_FIELDS if fields.get(key)}
    if isinstance(plugin := fields.get("exec"), dict) and os.sep in str(plugin.get("command")):
        fields["exec"] = plugin | {"command": str(folder / str(plugin["command"]))}
    return fields
