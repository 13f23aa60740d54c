"""How a setting is declared. Field `a_name` is the flag `--a-name` and the variable `HERDER_A_NAME`."""

from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Option:
    help: str
    aliases: tuple[str, ...] = ()
    minimum: float | None = None
    maximum: float | None = None


def setting(
    default: T, help: str, *aliases: str, minimum: float | None = None, maximum: float | None = None
) -> T:
    return field(default=default, metadata={"option": Option(help, aliases, minimum, maximum)})
