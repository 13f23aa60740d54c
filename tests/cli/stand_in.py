"""Stands in for an engine's program: notes how it was started, starts a helper, and serves as a simulator."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

MODULES = (
    "vllm/entrypoints/cli/main.py",
    "sglang/launch_server.py",
    "tokenspeed/cli.py",
    "smg_grpc_servicer/tokenspeed.py",
)


def install(folder):
    for module in MODULES:
        (folder / module).parent.mkdir(parents=True)
        (folder / module).write_text("from tests.cli.stand_in import main\n\nmain(__spec__.name)\n")


def main(module):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("--host", "--port", "--served-model-name", "--exit-with"):
        parser.add_argument(flag)
    parser.add_argument("--grpc", "--grpc-mode", action="store_true")
    parser.add_argument("--never-listen", action="store_true")
    flags, _ = parser.parse_known_args()

    helper = subprocess.Popen(["sh", "-c", "trap '' TERM; exec sleep 600"])
    start = {"argv": sys.argv[1:], "gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}
    with Path(os.environ["STAND_IN_STARTS"]).open("a") as starts:
        print(json.dumps(start | {"pids": [os.getpid(), helper.pid]}), file=starts)
    if flags.exit_with:
        print("out of memory")
        sys.exit(int(flags.exit_with))
    if flags.never_listen:
        helper.wait()

    from herder.cli import sim

    protocol = "grpc" if flags.grpc or module.startswith("smg_grpc_servicer") else "http"
    listening = ["--protocol", protocol, "--host", flags.host, "--base-port", flags.port]
    sim.main([*listening, "--model", flags.served_model_name, "--say", "Moo.", "--step-ms", "0"])
