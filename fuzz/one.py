"""Fuzzes one target, and ends the process: `python -m fuzz.one NAME SECONDS`."""

import importlib
import sys

import atheris

from fuzz import RESULTS

LONGEST_INPUT = 4096
HANG_SECS = 10


def fuzz(name, seconds):
    with atheris.instrument_imports(include=["herder"], enable_loader_override=False):
        target = importlib.import_module(f"fuzz.targets.{name}")
    corpus, dictionary = RESULTS / name, RESULTS / f"{name}.dict"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.SEEDS):
        (corpus / f"seed-{number}").write_bytes(seed)
    escaped = ("".join(f"\\x{byte:02x}" for byte in word) for word in target.WORDS)
    dictionary.write_text("".join(f'"{word}"\n' for word in escaped))
    options = {
        "dict": dictionary,
        "max_total_time": seconds,
        "max_len": LONGEST_INPUT,
        "timeout": HANG_SECS,
        "artifact_prefix": f"{corpus}-",
        "print_final_stats": 1,
    }
    atheris.Setup([name, str(corpus), *(f"-{key}={value}" for key, value in options.items())], target.check)
    atheris.Fuzz()


if __name__ == "__main__":
    fuzz(*sys.argv[1:])
