"""The `herder` command. Each subcommand is a module with `main(argv) -> int`, imported only when it runs."""

import errno
import importlib
import io
import os
import signal
import sys
from types import MappingProxyType

import herder
from herder.cli.terminal import one_line
from herder.core.errors import SetupError
from herder.core.extras import missing_extra
from herder.settings.values import did_you_mean, quoted

COMMANDS = MappingProxyType(
    {
        "serve": "Serve a model: the gateway and the built-in engine together",
        "chat": "Chat with any OpenAI-compatible server in the terminal",
        "launch": "Run the gateway in front of your engines; takes `smg launch`'s flags",
        "worker": "Run the built-in engine alone, as a gRPC worker",
        "doctor": "Check that a model's chat template works with tools and caching",
        "sim": "Run simulated workers, with no model",
        "bench": "Drive a server with a synthetic load or a trace",
        "smoke": "Check a deployment's answers against golden ones",
    }
)

_HELP = """\
usage: herder COMMAND [FLAGS]

An LLM inference gateway: one OpenAI-compatible endpoint in front of a fleet of engines.

Commands:
{commands}

Examples:
  herder serve HuggingFaceTB/SmolLM2-135M-Instruct
  herder chat
  herder launch --worker-urls http://gpu1:8000 grpc://gpu2:50051

`herder COMMAND --help` lists a command's flags, and `herder --version` prints the version."""


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # An ASCII locale must not crash on a model's text.
    try:
        return _dispatch(sys.argv[1:] if argv is None else argv)
    except SetupError as error:
        return _fail(error)
    except ModuleNotFoundError as error:
        if advice := missing_extra(error.name or ""):
            return _fail(advice)
        raise
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        _discard_output()  # The reader has left, as `head` does.
        return 128 + signal.SIGPIPE
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        _discard_output()
        return _fail(SetupError(f"cannot write {error.filename or 'the output'}: {error.strerror}"))


def _discard_output() -> None:
    """Python would complain again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _dispatch(argv: list[str]) -> int:
    name, *rest = argv or ["--help"]
    if name == "help" and rest:
        name, rest = rest[0], ["--help"]
    if name in ("-h", "--help", "help"):
        print(_HELP.format(commands="\n".join(f"  {name:8}{text}" for name, text in COMMANDS.items())))
        return 0
    if name in ("-V", "--version"):
        print(f"herder {herder.__version__}")
        return 0
    if name.startswith("-"):
        raise SetupError(
            f"name a command before any flag, as in `herder launch {name.partition('=')[0]} ...`"
        )
    if name not in COMMANDS:
        hint = did_you_mean(name.lower(), COMMANDS) or f"; the commands are {', '.join(COMMANDS)}"
        raise SetupError(f"unknown command {quoted(name)}{hint}")
    status: int = importlib.import_module(f"herder.cli.{name}").main(rest)
    return status


def _fail(error: SetupError) -> int:
    print(f"herder: {one_line(str(error))}", file=sys.stderr)
    return 1
