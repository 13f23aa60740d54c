"""The settings of several processes and several replicas."""

from dataclasses import dataclass

from herder.settings.schema import setting


@dataclass(frozen=True, kw_only=True)
class ScalingSettings:
    """Processes and replicas"""

    processes: str = setting("1", "Gateway processes on the one port: a number, or `auto` for one a core.")
    state_url: str | None = setting(
        None, "redis://USER:PASSWORD@HOST:PORT/NUMBER: where replicas share workers, limits and placements."
    )
