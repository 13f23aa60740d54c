"""The text of a command's `--help`."""

import shutil
import textwrap
from collections.abc import Sequence

from herder.settings.schema import Setting

_INDENT = 30


def format_help(
    prog: str, description: str, arguments: Sequence[tuple[str, Setting]], flags: Sequence[Setting]
) -> str:
    width = min(max(shutil.get_terminal_size().columns, 70), 120) - 1
    names = [name.upper() if is_required(entry) else f"[{name.upper()}]" for name, entry in arguments]
    lines = [" ".join(["usage:", prog, *names, "[FLAGS]"]), "", description.strip()]
    if arguments:
        lines += ["", "Arguments:"]
        lines += [_row(name.upper(), _explain(entry), width) for name, entry in arguments]
    for section, members in by_section(flags).items():
        lines += ["", f"{section}:"]
        lines += [_row(synopsis(entry), _explain(entry), width) for entry in members]
    closing = (
        "A flag --a-name is also the variable HERDER_A_NAME and the key a_name in the --config file. "
        "A flag wins over a variable, and a variable over the file. --no-a-name turns a switch off."
    )
    return "\n".join([*lines, "", _wrap(closing, width, "")])


def by_section(settings: Sequence[Setting]) -> dict[str, list[Setting]]:
    sections: dict[str, list[Setting]] = {}
    for entry in settings:
        sections.setdefault(entry.section, []).append(entry)
    return sections


def is_required(argument: Setting) -> bool:
    return argument.default in ("", ())


def synopsis(entry: Setting) -> str:
    spellings = ", ".join([entry.flag, *entry.option.aliases])
    if entry.switch:
        return spellings
    placeholder = "N" if entry.kind in (int, float) else "NAME" if entry.choices else "TEXT"
    return f"{spellings} {placeholder}{'...' if entry.many else ''}"


def shown_default(entry: Setting) -> str:
    if entry.default is True:
        return "on"
    if isinstance(entry.default, tuple):
        return " ".join(map(str, entry.default))
    return "" if entry.default is None or entry.default is False else str(entry.default)


def _explain(entry: Setting) -> str:
    choices = f" One of: {', '.join(map(str, entry.choices))}." if entry.choices else ""
    default = shown_default(entry)
    return entry.option.help + choices + (f" [{default}]" if default else "")


def _row(name: str, explanation: str, width: int) -> str:
    head, body = f"  {name}", _wrap(explanation, width, " " * _INDENT)
    return head + body[len(head) :] if len(head) < _INDENT - 1 else f"{head}\n{body}"


def _wrap(text: str, width: int, indent: str) -> str:
    return textwrap.fill(text, width, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)
