"""The references' results, cut down to what a repository can hold.

To write them again, and to compare every value with Herder's, run this where Herder, transformers,
torchvision and vLLM are installed: `python -m tests.media.families.golden`.
"""

import base64
import hashlib
import json
import sys
from pathlib import Path

import numpy as np

from tests.media.families.cases import CASES, ours, tolerance

PATH = Path(__file__).with_name("golden.json")
_SAMPLES = 128


def samples(values):
    return values.reshape(-1)[np.random.RandomState(0).randint(0, values.size, _SAMPLES)]


def stored_samples(record):
    return np.frombuffer(base64.b64decode(record["samples"]), "<f4")


def exact_part(result, side_names):
    sides = {name: _summary(result.sides[name]) for name in side_names}
    return {"ids": _summary(result.ids), "shape": list(result.values.shape), "sides": sides}


def _summary(values):
    values = np.asarray(values, "<f4")
    if values.size <= 3:
        return values.astype(float).round(5).tolist()
    return f"{values.shape} {hashlib.sha256(values.tobytes()).hexdigest()[:16]}"


def main():
    from tests.media.families.reference import theirs

    lines, worst, faults = [], {}, []
    for case in CASES:
        expected, actual = theirs(case), ours(case)
        exact = exact_part(expected, expected.sides)
        sampled = base64.b64encode(samples(expected.values).astype("<f4").tobytes()).decode()
        lines.append(f"{json.dumps(case.name)}: {json.dumps({'exact': exact, 'samples': sampled})}")
        if (found := exact_part(actual, expected.sides)) != exact:
            faults.append(f"{case.name}: {found}, not {exact}")
            continue
        share = float(np.abs(actual.values - expected.values).max()) / tolerance(case)
        worst[case.checkpoint] = max(worst.get(case.checkpoint, 0), share)
        if share > 1:
            faults.append(f"{case.name}: {share:.2f} times the tolerance")
    PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for checkpoint, share in worst.items():
        print(f"{checkpoint}: at most {share:.2f} of the tolerance")
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
