import argparse
import sys

import uvloop

from soak.run import soak

parser = argparse.ArgumentParser(
    prog="python -m soak",
    description="Runs a gateway under mixed load and faults. Any other flag goes to `herder launch`.",
    allow_abbrev=False,
)
parser.add_argument("--seed", type=int, default=1, help="chooses the requests and the faults")
parser.add_argument("--seconds", type=float, default=600, help="how long the faults go on")
options, flags = parser.parse_known_args()
print(f"Soaking for {options.seconds:g} s with seed {options.seed}", flush=True)
report = uvloop.run(soak(options.seed, options.seconds, flags))
print(report)
sys.exit(bool(report.failures))
