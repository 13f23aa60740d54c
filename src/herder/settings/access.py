"""The settings of keys, TLS, tenants, tracing and plugins."""

from dataclasses import dataclass
from typing import Literal

from herder.settings.schema import setting

PriorityClass = Literal["system", "interactive", "default", "bulk"]


@dataclass(frozen=True, kw_only=True)
class AccessSettings:
    """Keys and TLS"""

    api_key: str | None = setting(None, "Required of clients, and sent to workers with no key of their own.")
    tenant_api_key: tuple[str, ...] = setting(
        (),
        "TENANT:KEY: a further client key, with stored history of its own and no admin routes.",
        restricts=True,
    )
    tenant_api_key_file: str | None = setting(
        None, "More of those, one a line. It is read when it changes.", restricts=True
    )
    trust_tenant_header: bool = setting(False, "A header names the tenant of callers with no tenant's key.")
    tenant_header_name: str = setting("x-smg-tenant-id", "That header.")
    control_plane_api_keys: tuple[str, ...] = setting(
        (),
        "ID:NAME:ROLE:KEY: a key for admin routes. `admin` may do all, `viewer` read, `user` nothing.",
        restricts=True,
    )
    control_plane_api_keys_file: str | None = setting(
        None, "More of those, one a line, read on a change.", restricts=True
    )
    control_plane_audit_enabled: bool = setting(False, "Log each change and refusal on admin routes.")
    jwt_issuer: str | None = setting(None, "The OIDC issuer whose tokens open admin routes.", restricts=True)
    jwt_audience: str | None = setting(None, "The audience that those tokens must name.")
    jwt_jwks_uri: str | None = setting(None, "Where the issuer's keys are; by default it is asked.")
    jwt_role_mapping: tuple[str, ...] = setting(
        (), "THEIRS=ROLE: the role of a token's role or group.", restricts=True
    )
    tls_cert_path: str | None = setting(None, "Serve HTTPS with this certificate, read again on a change.")
    tls_key_path: str | None = setting(None, "Its private key, unless the certificate's file has it.")
    cors_allowed_origins: tuple[str, ...] = setting((), "Origins whose pages may call client routes, or `*`.")


@dataclass(frozen=True, kw_only=True)
class TenantSettings:
    """Tenants' limits and priorities"""

    tenant_rate_limit_enabled: bool = setting(False, "Limit each tenant's requests and tokens a minute.")
    tenant_rate_limit_config: str | None = setting(None, "The YAML file of those limits, read on a change.")
    priority_scheduler_enabled: bool = setting(False, "Admit requests by the class in x-smg-priority.")
    priority_scheduler_config: str | None = setting(None, "A YAML file of classes and of tenants' highest.")
    priority_scheduler_default_max_class: PriorityClass = setting(
        "default", "The highest class of a tenant that the file does not list."
    )
    usage_log: bool = setting(False, "Log the tenant, model and tokens of each request.")


@dataclass(frozen=True, kw_only=True)
class ExtensionSettings:
    """Traces and plugins"""

    enable_trace: bool = setting(False, "Export OpenTelemetry spans.")
    otlp_traces_endpoint: str = setting(
        "localhost:4317", "The collector's OTLP/gRPC address; https://HOST:PORT for TLS."
    )
    plugins: tuple[str, ...] = setting((), "Names in the entry-point group herder.plugins, in their order.")
