"""How a setting is declared. Field `a_name` is the flag `--a-name` and the variable `HERDER_A_NAME`."""

import inspect
import re
from dataclasses import dataclass, field
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

T = TypeVar("T")

VARIABLE_PREFIX = "HERDER_"
_SECRET_FLAG = re.compile(r"api-key(?!s?-file)|password|secret|-url$")


@dataclass(frozen=True)
class Option:
    help: str
    aliases: tuple[str, ...] = ()
    minimum: float | None = None
    maximum: float | None = None
    variables: tuple[str, ...] = ()
    """Other programs' variables for the same thing. The first one set counts, below all other sources."""
    restricts: bool = False
    """The gateway is more open without it, so a value that did not arrive must not pass unnoticed."""


def setting(
    default: T,
    help: str,
    *aliases: str,
    minimum: float | None = None,
    maximum: float | None = None,
    variables: tuple[str, ...] = (),
    restricts: bool = False,
) -> T:
    option = Option(help, aliases, minimum, maximum, variables, restricts)
    return field(default=default, metadata={"option": option})


@dataclass(frozen=True, kw_only=True)
class Setting:
    """A declared field, with its annotation taken apart."""

    name: str
    section: str
    option: Option
    default: object
    kind: type
    choices: tuple[Any, ...]
    many: bool
    optional: bool

    @property
    def flag(self) -> str:
        return flag_of(self.name)

    @property
    def switch(self) -> bool:
        return self.kind is bool and not self.many


@dataclass(frozen=True, kw_only=True)
class ForeignFlag:
    """Another program's flag that is no setting here, and what becomes of it."""

    flag: str
    treatment: Literal["accepted", "ignored", "refused"]
    reason: str
    switch: bool = False
    many: bool = False
    harmless: tuple[str, ...] = ()


def flag_of(name: str) -> str:
    """The one spelling of a field name, a file key or a typed flag."""
    return "--" + re.sub(r"[_\s]+", "-", name.strip().lstrip("-").lower())


def variable_of(flag: str) -> str:
    return VARIABLE_PREFIX + flag.removeprefix("--").replace("-", "_").upper()


def is_secret(flag: str) -> bool:
    """Whether messages must leave the value out. A database's URL holds its password."""
    return _SECRET_FLAG.search(flag) is not None


@cache
def settings_of(cls: type[Any]) -> tuple[Setting, ...]:
    """The class's settings in the order of its bases, each under the title of the class that declares it."""
    hints = get_type_hints(cls)
    found: dict[str, Setting] = {}
    for base in cls.__mro__:
        for name in inspect.get_annotations(base):
            declared = cls.__dataclass_fields__.get(name)
            if name not in found and declared is not None and "option" in declared.metadata:
                option = declared.metadata["option"]
                found[name] = _describe(name, _title(base), option, declared.default, hints[name])
    return tuple(found.values())


def _title(cls: type) -> str:
    # `dataclass` gives a class without a docstring its signature as one.
    undocumented = not cls.__doc__ or cls.__doc__.startswith(f"{cls.__name__}(")
    return "Options" if undocumented else str(cls.__doc__).strip().splitlines()[0].rstrip(".")


def _describe(name: str, section: str, option: Option, default: object, hint: Any) -> Setting:
    optional = get_origin(hint) in (Union, UnionType) and NoneType in get_args(hint)
    if optional:
        (hint,) = (member for member in get_args(hint) if member is not NoneType)
    many = get_origin(hint) is tuple
    if many:
        hint = get_args(hint)[0]
    choices = get_args(hint) if get_origin(hint) is Literal else ()
    kind = type(choices[0]) if choices else hint
    if kind not in (bool, int, float, str):
        raise TypeError(f"the setting {name} has the unsupported type {hint}")
    return Setting(
        name=name,
        section=section,
        option=option,
        default=default,
        kind=kind,
        choices=choices,
        many=many,
        optional=optional,
    )
