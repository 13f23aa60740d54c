"""A suite's file, and the file of its golden answers."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from herder.core.errors import SetupError
from herder.core.paths import user_path
from herder.settings.config_file import read_text
from herder.settings.yaml_nodes import Node, read_yaml
from herder.smoke.checks import COMPARERS, PLACE, Check, schema_problem

Goldens = dict[str, dict[str, Any]]
"""By the case's name, then by the place in the reply."""


@dataclass(frozen=True, kw_only=True)
class Case:
    name: str
    path: str
    body: Any
    """None makes it a GET."""
    status: int
    checks: tuple[Check, ...]


@dataclass(frozen=True, kw_only=True)
class Suite:
    file: Path
    prepare: tuple[str, ...]
    serve: tuple[str, ...]
    url: str | None
    cases: tuple[Case, ...]

    @property
    def goldens_file(self) -> Path:
        return goldens_beside(self.file)

    def read_goldens(self) -> Goldens:
        if not self.goldens_file.exists():
            return {}
        try:
            goldens = json.loads(read_text(str(self.goldens_file)).strip() or "{}")
        except (ValueError, RecursionError) as error:
            raise SetupError(f"{self.goldens_file} is not valid JSON: {error}") from None
        if not isinstance(goldens, dict) or not all(isinstance(each, dict) for each in goldens.values()):
            raise SetupError(f"{self.goldens_file} must hold an object for each case")
        return goldens


def goldens_beside(suite_file: Path) -> Path:
    return suite_file.parent / f"{suite_file.stem}.golden.json"


def saved_form(goldens: Goldens) -> bytes:
    def block(values: dict[str, Any]) -> str:
        lines = (f"    {json.dumps(place)}: {json.dumps(value)}" for place, value in values.items())
        return "{\n" + ",\n".join(lines) + "\n  }"

    cases = (f"  {json.dumps(name)}: {block(values)}" for name, values in goldens.items() if values)
    return ("{\n" + ",\n".join(cases) + "\n}\n").encode()


def read_suite(path: str) -> Suite:
    top = read_yaml(path).keys("prepare", "serve", "url", "cases")
    cases: dict[str, Case] = {}
    for node in top["cases"].items():
        case = _case(node)
        if cases.setdefault(case.name, case) is not case:
            raise node.error(f"repeats the name {case.name!r}")
    if not cases:
        raise top["cases"].error("is empty, so the suite would prove nothing")
    return Suite(
        file=user_path(path).absolute(),
        prepare=tuple(word.text() for word in top["prepare"].items()),
        serve=tuple(word.text() for word in top["serve"].items()),
        url=top["url"].optional_text(),
        cases=tuple(cases.values()),
    )


def _case(node: Node) -> Case:
    keys = node.keys("name", "path", "body", "status", "checks")
    checks = tuple(map(_check, keys["checks"].items()))
    if not checks:
        raise keys["checks"].error("is empty, so the case would prove nothing")
    for place in {check.place for check in checks if check.joined}:
        if any(check.place == place and not check.joined for check in checks):
            raise keys["checks"].error(f"has {place} both joined and not, and a place has one golden")
    return Case(
        name=keys["name"].text(),
        path="/" + keys["path"].text().lstrip("/"),
        body=keys["body"].json(),
        status=int(keys["status"].number(200, least=100)),
        checks=checks,
    )


def _check(node: Node) -> Check:
    if not node.is_mapping():
        return Check(place=_place(node))
    keys = node.keys("at", "compare", "tolerance", "schema", "joined")
    comparer = keys["compare"].word(COMPARERS) if keys["compare"] else "exact"
    if comparer == "schema" and (problem := schema_problem(keys["schema"].json())):
        raise keys["schema"].error(problem)
    return Check(
        place=_place(keys["at"]) if keys["at"] else "",
        comparer=comparer,
        tolerance=keys["tolerance"].number(Check.tolerance),
        schema=keys["schema"].json(),
        joined=keys["joined"].flag(),
    )


def _place(node: Node) -> str:
    if not re.fullmatch(PLACE, place := node.text()):
        raise node.error("must be a place in the reply, such as choices[0].text or events[*].delta")
    return place
