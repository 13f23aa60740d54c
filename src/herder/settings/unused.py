"""Warns of settings that were given and will do nothing."""

import logging
from dataclasses import fields

from herder.settings.gateway import GatewaySettings, LogSettings
from herder.settings.schema import flag_of

log = logging.getLogger("herder.settings")

COMMAND_LOG = "herder.command"
"""The name of the log handlers with which a command honours `LogSettings`."""


def warn_of_unused(settings: GatewaySettings) -> None:
    if not any(handler.name == COMMAND_LOG for handler in logging.getLogger().handlers):
        for name in _changed(settings, *(each.name for each in fields(LogSettings))):
            log.warning("%s has no effect in a program of your own; configure the logger `herder`", name)
    for needed, is_given, names in _needs(settings):
        for name in [] if is_given else _changed(settings, *names.split()):
            log.warning("%s has no effect without %s", flag_of(name), needed)


def _needs(settings: GatewaySettings) -> list[tuple[str, object, str]]:
    """A flag, whether it is given, and the settings that count only with it."""
    history = settings.history_backend
    return [
        ("--tenant-rate-limit-enabled", settings.tenant_rate_limit_enabled, "tenant_rate_limit_config"),
        (
            "--priority-scheduler-enabled",
            settings.priority_scheduler_enabled,
            "priority_scheduler_config priority_scheduler_default_max_class",
        ),
        ("--trust-tenant-header", settings.trust_tenant_header, "tenant_header_name"),
        ("--jwt-issuer", settings.jwt_issuer, "jwt_role_mapping"),
        ("--enable-trace", settings.enable_trace, "otlp_traces_endpoint"),
        (
            "--service-discovery",
            settings.service_discovery or settings.discovery_provider == "kubernetes",
            "service_discovery_port service_discovery_namespace model_id_from "
            "kv_connector_annotation kv_engine_id_annotation",
        ),
        ("--discovery-file", settings.discovery_file, "discovery_check_interval_secs"),
        (
            "--history-backend memory",
            history == "memory",
            "history_memory_max_responses history_memory_max_items history_memory_retention_secs",
        ),
        ("--history-backend postgres", history == "postgres", "postgres_pool_max postgres_op_timeout_secs"),
        (
            "--history-backend redis",
            history == "redis",
            "redis_pool_max redis_retention_days redis_op_timeout_secs",
        ),
    ]


def _changed(settings: GatewaySettings, *names: str) -> list[str]:
    return [name for name in names if getattr(settings, name) != getattr(GatewaySettings, name)]
