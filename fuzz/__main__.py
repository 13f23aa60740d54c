"""Runs targets one after another, each in a process of its own, since libFuzzer never returns."""

import argparse
import os
import subprocess
import sys

from fuzz import RESULTS
from fuzz.targets import NAMES


def _fails(name, seconds):
    # The HPACK decoder's panics are caught, and a backtrace for each would take most of the time.
    environment = os.environ | {"RUST_BACKTRACE": "0"}
    return subprocess.call([sys.executable, "-m", "fuzz.one", name, str(seconds)], env=environment) != 0


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz")
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(NAMES)}; by default all")
    parser.add_argument("--seconds", type=int, default=120, help="for each target")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(NAMES):
        parser.error(f"there is no target {unknown.pop()!r}; choose from {', '.join(NAMES)}")
    failed = [name for name in arguments.targets or NAMES if _fails(name, arguments.seconds)]
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}. The inputs are in {RESULTS}.")


if __name__ == "__main__":
    main()
