"""From the values that a Python program gives to settings, by way of the text that a flag would hold."""

import os
from numbers import Real

from herder.core.errors import SetupError
from herder.settings.schema import Setting
from herder.settings.values import Given, convert


def checked(setting: Setting, value: object) -> object:
    if value is None and setting.optional:
        return None
    written: str | list[str]
    if isinstance(value, list | tuple | set | frozenset):
        if setting.many and not value:
            return ()
        written = [_text(setting, item) for item in value]
    elif setting.many and not isinstance(value, str):
        written = [_text(setting, value)]
    else:
        written = _text(setting, value)
    return convert(setting, Given(setting.name, written))


def _text(setting: Setting, value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Real) and (setting.kind is bool or not isinstance(value, bool)):
        return str(value)
    what = "None" if value is None else f"of the type {type(value).__name__}"
    raise SetupError(f"{setting.name} cannot be {what}")
