"""Runs the cases, prints a table for each, and saves the figures. Exits with 1 if a target is missed."""

import argparse
import importlib
import inspect
import pkgutil
import signal
import sys
from collections.abc import Mapping
from pathlib import Path

import uvloop

import benchmarks
from benchmarks.case import Case, Invalid, Options
from benchmarks.processes import GATEWAYS
from benchmarks.report import Outcome, save, show
from herder.cli.process import raise_open_files_limit
from herder.core.errors import SetupError


def find_cases() -> dict[str, Case]:
    cases: dict[str, Case] = {}
    for module in pkgutil.iter_modules(benchmarks.__path__):
        if not module.name.startswith("_"):
            cases |= getattr(importlib.import_module(f"benchmarks.{module.name}"), "CASES", {})
    return cases


def parse(argv: list[str], cases: Mapping[str, Case]) -> argparse.Namespace:
    summaries = {name: (inspect.getdoc(case) or "").partition("\n")[0] for name, case in cases.items()}
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Measures Herder beside SMG, whose binary HERDER_SMG names. Keep the machine quiet.",
        epilog="cases:\n" + "\n".join(f"  {name:20}{summary}" for name, summary in summaries.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("cases", nargs="*", metavar="CASE", help="all by default; `cpu` is every `cpu-*`")
    parser.add_argument("--rounds", type=int, default=Options.rounds, help="figures are their median")
    parser.add_argument("--only", choices=GATEWAYS, help="run one gateway, which leaves ratios unchecked")
    parser.add_argument("--results", type=Path, default=Path("bench-results"), help="folder for the JSON")
    arguments = parser.parse_args(argv)
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    chosen = []
    for word in arguments.cases:
        matches = [name for name in cases if f"{name}-".startswith(f"{word.strip().lower()}-")]
        chosen += matches or parser.error(f"unknown case {word!r}; choose from {', '.join(cases)}")
    arguments.cases = list(dict.fromkeys(chosen or cases))
    return arguments


def main(argv: list[str]) -> int:
    cases = find_cases()
    arguments = parse(argv, cases)
    options = Options(rounds=arguments.rounds, gateways=(arguments.only,) if arguments.only else GATEWAYS)
    raise_open_files_limit()
    outcomes = []
    for name in arguments.cases:
        print(f"Running {name} ...", file=sys.stderr, flush=True)
        try:
            outcome = Outcome(name, uvloop.run(cases[name](options)))
        except (Invalid, SetupError) as error:
            outcome = Outcome(name, error=str(error))
        show(outcome)
        outcomes.append(outcome)
    print(f"Saved {save(outcomes, options, arguments.results)}")
    return 0 if all(outcome.passed for outcome in outcomes) else 1


if __name__ == "__main__":
    # Unwinding as on Ctrl-C stops the child processes.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
