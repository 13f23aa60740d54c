"""Builds any dataclass of `setting()` fields from flags, `HERDER_*` variables and `--config FILE`."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import TypeVar, cast

from herder.core.errors import SetupError
from herder.core.paths import user_path
from herder.settings.schema import ForeignFlag, Setting, flag_of, setting, settings_of
from herder.settings.sources import Vocabulary, from_file, from_flags, from_foreign_variables, from_variables
from herder.settings.usage import format_help, is_required
from herder.settings.values import Given, convert, quoted, to_bool

T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ConfigSettings:
    """Settings file"""

    config: str | None = setting(None, "A YAML, JSON or TOML file of settings.")


def parse_settings(
    cls: type[T],
    argv: Sequence[str],
    *,
    prog: str,
    description: str,
    positional: Sequence[str] = (),
    environ: Mapping[str, str] = os.environ,
    foreign: Iterable[ForeignFlag] = (),
    spellings: Mapping[str, str] | None = None,
    warn: Callable[[str], None] = log.warning,
) -> T:
    """A flag wins over a variable, and a variable over the file. `--help` prints and exits.

    `positional` names the settings that bare arguments fill, in order; one whose default is `""` or `()`
    is required. `foreign` holds another program's flags, and `spellings` its further names for a flag.
    """
    (config,) = settings_of(ConfigSettings)
    declared = settings_of(cast(type, cls))
    known = vocabulary([*declared, config], foreign, spellings or {})
    arguments = [(name, entry) for name in positional for entry in declared if known[flag_of(name)] is entry]
    if {"-h", "--help"} & set(takewhile(lambda word: word != "--", argv)):
        flags = [entry for entry in declared if entry not in dict(arguments).values()]
        print(format_help(prog, description, arguments, [*flags, config]))
        raise SystemExit(0)

    written = from_variables(environ, known, warn) | from_flags(argv, known, positional)
    if config.flag in written:
        written = from_file(str(convert(config, written.pop(config.flag))), known, warn) | written
    written = from_foreign_variables(environ, declared) | written

    values = {}
    for flag, given in written.items():
        entry = known[flag]
        if isinstance(entry, Setting):
            values[entry.name] = convert(entry, given)
        else:
            _judge(entry, given, warn)
    for name, argument in arguments:
        if is_required(argument) and not values.get(argument.name):
            raise SetupError(f"{name.upper()} is missing; see `{prog} --help`")
    return cls(**values)


def config_files(cls: type, argv: Sequence[str], positional: Sequence[str]) -> list[Path]:
    """That of `--config`, if any, which parsed settings no longer name."""
    (config,) = settings_of(ConfigSettings)
    known = vocabulary([*settings_of(cls), config], (), {})
    written = from_variables(os.environ, known, lambda _: None) | from_flags(argv, known, positional)
    return [user_path(str(convert(config, written[config.flag])))] if config.flag in written else []


def vocabulary(
    declared: Iterable[Setting], foreign: Iterable[ForeignFlag], spellings: Mapping[str, str]
) -> Vocabulary:
    """A setting wins over a foreign flag or a further spelling of the same name."""
    known: dict[str, Setting | ForeignFlag] = {entry.flag: entry for entry in foreign}
    for entry in declared:
        known.update(dict.fromkeys(map(flag_of, (entry.flag, *entry.option.aliases)), entry))
    for spelling, flag in spellings.items():
        known.setdefault(spelling, known[flag])
    return known


def _judge(entry: ForeignFlag, given: Given, warn: Callable[[str], None]) -> None:
    if entry.switch and isinstance(given.value, str):
        asks_for_something = to_bool(given.value, given.origin)
    else:
        asks_for_something = any(value.lower() not in entry.harmless for value in given.items())
    if not asks_for_something or entry.treatment == "accepted":
        return
    if entry.treatment == "ignored":
        warn(f"{given.origin} has no effect: {entry.reason}")
        return
    # Only a flag with harmless values is refused for its value; any other may hold a secret.
    value = f" {quoted(' '.join(given.items()))}" if entry.harmless else ""
    raise SetupError(f"{given.origin}{value} is not supported: {entry.reason}")
