import sys

import pytest

import herder
from herder.cli.main import COMMANDS, main
from tests.cli.commands import FREE_PORTS, run


def test_version(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"herder {herder.__version__}\n"


@pytest.mark.parametrize(
    ("argv", "line"),
    [
        (["lunch"], "unknown command 'lunch'; did you mean launch?"),
        (["--api-key=hunter2"], "name a command before any flag, as in `herder launch --api-key ...`"),
        (["serve"], "MODEL is missing; see `herder serve --help`"),
        (["launch", "--port", "8\n0\x1b"], "--port must be a whole number, not '8\\n0\\x1b'"),
    ],
)
def test_a_mistake_is_one_line(capsys, argv, line):
    assert main(argv) == 1
    assert capsys.readouterr() == ("", f"herder: {line}\n")


def test_serve_does_not_pass_its_own_engine_off_as_another(capsys):
    assert main(["serve", "m", "--backend", "vllm", *FREE_PORTS]) == 1
    assert "vllm is not installed for" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["serve", "worker"])
def test_a_missing_extra_says_what_to_install(command):
    script = "import sys; sys.modules['torch'] = None; from herder.cli.main import main; sys.exit(main())"
    status, _, errors = run(command, "m", command=(sys.executable, "-c", script))
    assert status == 1
    assert (
        errors == 'herder: torch is not installed; in Herder\'s source folder, run: pip install ".[worker]"\n'
    )


def test_every_help_works_without_torch():
    script = """
import contextlib, sys
from herder.cli.main import COMMANDS, main
main([])
for command in COMMANDS:
    with contextlib.suppress(SystemExit):
        main(["help", command])
sys.exit("torch" in sys.modules or "transformers" in sys.modules)
"""
    status, output, errors = run(command=(sys.executable, "-c", script))
    assert (status, errors) == (0, "")
    for command in ["COMMAND", *COMMANDS]:
        assert f"usage: herder {command} " in output
