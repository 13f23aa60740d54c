"""Refuses a pipe, such as a shell's `<(...)`, for a file that is read more than once."""

from herder.core.errors import SetupError
from herder.core.paths import is_stream
from herder.settings.gateway import GatewaySettings
from herder.settings.schema import flag_of

_READ_AGAIN = (
    "tenant_api_key_file",
    "control_plane_api_keys_file",
    "tenant_rate_limit_config",
    "tls_cert_path",
    "tls_key_path",
    "ca_cert_paths",
    "client_cert_path",
    "client_key_path",
    "chat_template",
)
_READ_BY_EACH_PROCESS = ("priority_scheduler_config", "mcp_config_path", "schema_config", "kubeconfig")


def refuse_pipes(settings: GatewaySettings) -> None:
    reasons = dict.fromkeys(_READ_AGAIN, "it is read again while the gateway runs")
    if settings.processes != "1":
        reasons |= dict.fromkeys(_READ_BY_EACH_PROCESS, "each of --processes reads it")
    for name, reason in reasons.items():
        given = getattr(settings, name) or ()
        for path in [given] if isinstance(given, str) else given:
            if is_stream(path):
                raise SetupError(f"{flag_of(name)} {path} must be a regular file, since {reason}")
