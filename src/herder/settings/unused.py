"""Warns of settings that were given and will do nothing."""

import logging
from dataclasses import fields

from herder.settings.gateway import GatewaySettings, LogSettings

log = logging.getLogger("herder.settings")

COMMAND_LOG = "herder.command"
"""The name of the log handlers with which a command honours `LogSettings`."""


def warn_of_unused(settings: GatewaySettings) -> None:
    if not any(handler.name == COMMAND_LOG for handler in logging.getLogger().handlers):
        for name in _changed(settings, *(each.name for each in fields(LogSettings))):
            log.warning("%s has no effect in a program of your own; configure the logger `herder`", name)


def _changed(settings: GatewaySettings, *names: str) -> list[str]:
    return [name for name in names if getattr(settings, name) != getattr(GatewaySettings, name)]
