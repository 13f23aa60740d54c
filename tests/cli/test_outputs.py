"""What `herder bench` and `herder smoke` do to the user's files."""

import json
import stat
from pathlib import Path

import pytest

from herder.cli import bench
from herder.cli.main import main
from tests.cli.commands import HERDER, run
from tests.sim.load.samples import LOG, growing, write

QUICK = "bench --virtual --duration 2"
SUITE = "cases: [{name: a, path: /v1/models, checks: ['data[0].id']}]"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bench, "settle_garbage_collector", lambda: None)
    assert main([*QUICK.split(), "--label", "old", "--output", "run.json"]) == 0
    Path("traces").mkdir()
    write(tmp_path / "traces/agent.json", growing())
    write(tmp_path / "log.jsonl", *LOG)
    Path("flags.json").write_text("{}")
    Path("suite.yaml").write_text(SUITE)
    Path("suite.golden.json").write_text('{"a": {"data[0].id": "old"}}')
    Path("soft.svg").symlink_to("run.json")
    Path("hard.json").hardlink_to("run.json")


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def run_in_shell(script, command):
    return run(*command.split(), command=("sh", "-c", script, "sh", *HERDER), PYTHONDONTWRITEBYTECODE="1")


@pytest.mark.parametrize(
    "command",
    [
        f"{QUICK} --baseline run.json --output traces/../run.json",
        f"{QUICK} --compare run.json --output hard.json",
        f"{QUICK} --trace log.jsonl --output log.jsonl",
        f"{QUICK} --trace traces --output traces/agent.json",
        f"{QUICK} --config flags.json --output flags.json",
        f"{QUICK} --output new.svg --plot ./new.svg",
        "bench --compare run.json --plot soft.svg",
        "smoke suite.yaml --junit suite.yaml",
        "smoke suite.yaml --junit suite.golden.json",
        "smoke suite.yaml --config flags.json --junit flags.json",
    ],
)
def test_an_output_that_would_replace_another_file_of_the_run_is_refused(command, capsys):
    before = files()
    assert main(command.split()) == 1
    assert ("would overwrite" in capsys.readouterr().err, files()) == (True, before)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        f"{QUICK} --output run.json",
        "smoke suite.yaml --url {url} --update",
        "smoke suite.yaml --url {url} --junit run.json",
    ],
)
def test_a_write_that_fails_leaves_the_old_file(command, upstream):
    before = files()
    status, _, errors = run_in_shell('ulimit -f 0; exec "$@"', command.format(url=upstream.url))
    assert (status, "cannot write" in errors, files()) == (1, True, before)


def test_a_link_and_a_mode_are_kept():
    Path("run.json").chmod(0o640)
    assert main([*QUICK.split(), "--label", "new", "--output", "soft.svg"]) == 0
    assert json.loads(Path("run.json").read_text())["label"] == "new"
    assert (Path("soft.svg").is_symlink(), stat.S_IMODE(Path("run.json").stat().st_mode)) == (True, 0o640)


@pytest.mark.slow
@pytest.mark.parametrize("script", ['"$@" | cat >>log', '"$@" >>log'])
def test_standard_output_is_added_to(script):
    Path("log").write_text("earlier\n")
    run_in_shell(script, f"{QUICK} --output /dev/stdout")
    text = Path("log").read_text()
    assert (text.startswith("earlier\n{"), "Time to first token" in text) == (True, True)
