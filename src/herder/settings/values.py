"""From the text that any source gives to a setting's typed value."""

import difflib
import json
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from herder.core.errors import SetupError
from herder.settings.schema import Setting, is_secret

_TRUE = ("true", "yes", "on", "1")
_FALSE = ("false", "no", "off", "0")
_LONGEST_QUOTE = 60


@dataclass(frozen=True)
class Given:
    """A value as it was written, and where: the origin starts every message about it."""

    origin: str
    value: str | list[str] | None

    def items(self) -> list[str]:
        """One text holds a list as JSON, or separated by commas or spaces."""
        if not isinstance(self.value, str):
            return self.value or []
        try:
            listed = json.loads(self.value, parse_int=str, parse_float=str)
        except (ValueError, RecursionError):
            listed = None
        if isinstance(listed, list) and all(isinstance(item, str) for item in listed):
            return listed
        return _split(self.value)


def convert(setting: Setting, given: Given) -> object:
    if given.value is None and setting.optional:
        return None
    if setting.many:
        items = given.items()
        blank = isinstance(given.value, str) and not given.value.strip()
        if blank or (setting.option.restricts and not items and given.value is not None):
            raise SetupError(f"{given.origin} is empty")
        if setting.kind in (int, float):
            items = [number for item in items for number in _split(item)]
        return tuple(_scalar(setting, item, given.origin) for item in items)
    if given.value is None:
        return setting.default
    if isinstance(given.value, list):
        raise SetupError(f"{given.origin} takes one value, not a list")
    return _scalar(setting, given.value, given.origin)


def to_bool(text: str, origin: str) -> bool:
    word = text.strip().lower()
    if word not in _TRUE + _FALSE:
        raise SetupError(f"{origin} must be true or false, not {quoted(text)}")
    return word in _TRUE


def quoted(text: str) -> str:
    return repr(text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "...")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A clause to append to a message, or nothing."""
    known = list(known)
    close = difflib.get_close_matches(word, known, n=1, cutoff=0.75)
    longer = [name for name in known if name.startswith(word)]
    best = longer if len(longer) == 1 else close
    return f"; did you mean {best[0]}?" if best else ""


def _split(text: str) -> list[str]:
    return [item for item in re.split(r"[,\s]+", text) if item]


def _scalar(setting: Setting, text: str, origin: str) -> object:
    text = text.strip()
    if not text:
        # `--api-key "$KEY"` with KEY unset must not start an open gateway.
        raise SetupError(f"{origin} is empty")
    if setting.choices:
        return _choice(setting, text, origin)
    if setting.kind is bool:
        return to_bool(text, origin)
    return text if setting.kind is str else _number(setting, text, origin)


def _choice(setting: Setting, text: str, origin: str) -> object:
    def fold(word: object) -> str:
        return str(word).lower().replace("-", "_")

    for choice in setting.choices:
        if fold(choice) == fold(text):
            return choice
    names = [str(choice) for choice in setting.choices]
    raise SetupError(
        f"{origin} must be one of {', '.join(names)}{_but_got(setting, text)}"
        f"{did_you_mean(fold(text), names)}"
    )


def _number(setting: Setting, text: str, origin: str) -> float:
    def invalid(wanted: str) -> SetupError:
        return SetupError(f"{origin} must be {wanted}{_but_got(setting, text)}")

    wanted = "a whole number" if setting.kind is int else "a number"
    try:
        number = float(text)
    except ValueError:
        raise invalid(wanted) from None
    if not math.isfinite(number) or (setting.kind is int and not number.is_integer()):
        raise invalid(wanted)
    low, high = setting.option.minimum, setting.option.maximum
    if (low is not None and number < low) or (high is not None and number > high):
        raise invalid(bounds(setting))
    if setting.kind is not int:
        return number
    try:
        return int(text)  # Exact beyond 2**53, where the float is not.
    except ValueError:
        return int(number)


def bounds(setting: Setting) -> str:
    low, high = setting.option.minimum, setting.option.maximum
    if low is not None and high is not None:
        return f"from {low} to {high}"
    if low is not None:
        return f"at least {low}"
    return "" if high is None else f"at most {high}"


def _but_got(setting: Setting, text: str) -> str:
    return "" if is_secret(setting.flag) else f", not {quoted(text)}"
