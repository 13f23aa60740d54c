"""The built-in engine's workers, as `herder serve` starts them."""

import os
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

from herder.cli.child import command_of, greeting, until_reported
from herder.cli.seats import loopback_variables, worker_environ
from herder.cli.supervisor import Program
from herder.core.extras import require_extra
from herder.engines.launchers.base import Seat
from herder.settings.commands import ServeSettings, WorkerCommandSettings
from herder.settings.gateway import LogSettings
from herder.settings.worker import EngineSettings

WORKER_COMMAND = command_of("herder.cli.worker_process")


def builtin_programs(settings: ServeSettings, seats: Sequence[Seat]) -> list[Program]:
    require_extra("worker")
    return [
        Program(
            command=WORKER_COMMAND,
            environ=loopback_variables(settings)
            | worker_environ(os.environ, index, len(seats), settings.device, settings.expert_parallel_size),
            greeting=greeting(**asdict(worker_settings(settings, seat))),
            until_ready=until_reported,
        )
        for index, seat in enumerate(seats)
    ]


def worker_settings(settings: ServeSettings, seat: Seat) -> WorkerCommandSettings:
    values = values_of(settings, EngineSettings) | values_of(settings, LogSettings)
    if seat.role != "regular":
        values["role"] = seat.role
    return WorkerCommandSettings(model_path=settings.model_path, host=seat.host, port=seat.port, **values)


def values_of(settings: ServeSettings, part: type[Any]) -> dict[str, Any]:
    return {field.name: getattr(settings, field.name) for field in fields(part)}
