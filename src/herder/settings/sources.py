"""The three sources of settings. Each gives what was written, by the flag that it stands for."""

import difflib
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from herder.core.errors import SetupError
from herder.settings.config_file import read_config
from herder.settings.schema import VARIABLE_PREFIX, ForeignFlag, Setting, flag_of, is_secret, variable_of
from herder.settings.values import Given, did_you_mean, quoted

Vocabulary = Mapping[str, Setting | ForeignFlag]
"""Every spelling that a command knows."""

# For each Service, Kubernetes sets NAME_PORT=tcp://ADDRESS in the pods of its namespace.
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://")


def from_flags(argv: Sequence[str], known: Vocabulary, positional: Sequence[str]) -> dict[str, Given]:
    found: dict[str, Given] = {}
    words, unfilled = deque(argv), deque(positional)
    previous, flags_ended = "", False
    while words:
        word = words.popleft()
        if word == "--" and not flags_ended:
            flags_ended = True
        elif flags_ended or not _is_flag(word):
            if not unfilled:
                shown = "" if is_secret(previous) else f" {quoted(word)}"
                raise SetupError(f"unexpected argument{shown}" + (f" after {previous}" if previous else ""))
            name = unfilled.popleft()
            entry = known[flag_of(name)]
            values = [word, *_take_values(words)] if entry.many else word
            _record(found, entry.flag, Given(name.upper(), values))
        else:
            entry, given = _read_flag(word, words, known)
            _record(found, entry.flag, given)
            previous = entry.flag
    return found


def from_variables(
    environ: Mapping[str, str], known: Vocabulary, warn: Callable[[str], None]
) -> dict[str, Given]:
    variables = {variable_of(spelling): entry for spelling, entry in known.items()}
    found: dict[str, Given] = {}
    for name, value in sorted(environ.items()):
        if not name.startswith(VARIABLE_PREFIX) or (name.endswith("_PORT") and _SERVICE_LINK.match(value)):
            continue
        entry = variables.get(name)
        if entry is None:
            # Other commands and Kubernetes share the prefix, so only a near miss is worth a word.
            if close := difflib.get_close_matches(name, variables, n=1, cutoff=0.9):
                warn(f"{name} is not a setting; did you mean {close[0]}?")
        elif value.strip():
            _record_once(found, entry.flag, Given(name, value))
        elif _is_missed(entry):
            warn(f"{name} is empty, so it counts as not set")
    return found


def from_foreign_variables(environ: Mapping[str, str], declared: Sequence[Setting]) -> dict[str, Given]:
    return {
        entry.flag: Given(name, environ[name])
        for entry in declared
        for name in reversed(entry.option.variables)
        if environ.get(name, "").strip()
    }


def from_file(path: str, known: Vocabulary, warn: Callable[[str], None]) -> dict[str, Given]:
    found: dict[str, Given] = {}
    for key, given in read_config(path):
        entry = known.get(flag_of(key))
        if entry is None or entry.flag == "--config":
            # A line that lacks the space after its colon is all key, the value included.
            name = re.split(r"[:=]", key)[0]
            keys = [flag[2:].replace("-", "_") for flag in known if flag != "--config"]
            hint = did_you_mean(name.lower().replace("-", "_"), keys)
            raise SetupError(f"{path}: unknown key {quoted(name)}{hint}")
        if given.value is None and isinstance(entry, Setting) and _is_missed(entry):
            warn(f"{given.origin} is empty, so it counts as not set")
        _record_once(found, entry.flag, given)
    return found


def _read_flag(word: str, words: deque[str], known: Vocabulary) -> tuple[Setting | ForeignFlag, Given]:
    typed, has_value, value = word.partition("=")
    flag = flag_of(typed)
    entry = known.get(flag)
    if entry is None:
        negated = known.get(f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}")
        if negated is not None and negated.switch and not has_value:
            return negated, Given(typed, "false")
        # A flag and its value quoted as one word: keep the value out of the message.
        name, *rest = typed.split()
        if rest and flag_of(name) in known:
            raise SetupError(f"{name} and its value must be two arguments, or joined by =")
        raise SetupError(f"unknown flag {name}{did_you_mean(flag_of(name), known)}")
    if has_value:
        return entry, Given(typed, [value] if entry.many else value)
    if entry.switch:
        return entry, Given(typed, "true")
    if entry.many:
        if not (values := _take_values(words)) and _restricts(entry):
            raise SetupError(f"{typed} needs a value")
        return entry, Given(typed, values)
    if not words or words[0].startswith("--"):
        raise SetupError(f"{typed} needs a value")
    return entry, Given(typed, words.popleft())


def _restricts(entry: Setting | ForeignFlag) -> bool:
    return isinstance(entry, Setting) and entry.option.restricts


def _is_missed(entry: Setting | ForeignFlag) -> bool:
    return is_secret(entry.flag) or _restricts(entry)


def _is_flag(word: str) -> bool:
    return re.match(r"--|-[A-Za-z]", word) is not None


def _take_values(words: deque[str]) -> list[str]:
    values = []
    while words and not _is_flag(words[0]):
        values.append(words.popleft())
    return values


def _record(found: dict[str, Given], flag: str, given: Given) -> None:
    """A repeated list flag adds to its list; otherwise the last one wins."""
    if flag == "--config" and flag in found:
        raise SetupError("--config is given twice; Herder reads one file")
    if flag in found and isinstance(given.value, list):
        given = Given(given.origin, found[flag].items() + given.value)
    found[flag] = given


def _record_once(found: dict[str, Given], flag: str, given: Given) -> None:
    if flag in found and found[flag].value != given.value:
        raise SetupError(f"{given.origin} sets {flag} a second time, to another value")
    found[flag] = given
