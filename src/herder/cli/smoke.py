"""`herder smoke`: golden tests of a deployment."""

import asyncio
import contextlib
import signal
import sys
import tempfile
import textwrap
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from herder.cli.logs import logging_to
from herder.cli.outputs import check_outputs, write_output
from herder.cli.process import run_until_signal
from herder.cli.serve_flags import read_serve_settings
from herder.cli.terminal import escaped, one_line
from herder.core.errors import SetupError
from herder.core.paths import user_path
from herder.core.racing import first_to_end
from herder.settings.parse import config_files, parse_settings
from herder.settings.smoke import SmokeSettings
from herder.smoke.junit import junit_report
from herder.smoke.runner import Result, Runner
from herder.smoke.suite import Goldens, Suite, goldens_beside, read_suite, saved_form

DESCRIPTION = """\
Sends a suite's requests, alone and then concurrently, and compares the answers with their goldens.

  herder smoke smoke/single.yaml
  herder smoke release.yaml --url http://staging:30000 --junit smoke.xml"""

POSITIONAL = ("suite",)
OWN_FLAGS = {
    "--port": "0",
    "--prometheus-port": "0",
    "--shutdown-grace-period-secs": "0",
    "--log-level": "warn",
}
PREPARE_SECS = 1800


def main(argv: list[str]) -> int:
    settings = parse_settings(
        SmokeSettings, argv, prog="herder smoke", description=DESCRIPTION, positional=POSITIONAL
    )
    junit = user_path(settings.junit) if settings.junit else None
    _check_files(settings, argv, junit)
    results: list[Result] = []
    error: str | None = "The run was interrupted"

    def report(result: Result) -> None:
        results.append(result)
        print(
            f"{'FAIL' if result.problems else 'ok':5}{one_line(result.case.name)} ({result.phase})",
            flush=True,
        )
        for problem in result.problems:
            print(textwrap.indent(escaped(problem, keep="\n"), "     "))

    async def test() -> None:
        nonlocal error
        if (goldens := await _test(suite, settings, Runner(suite, settings, report))) is not None:
            write_output(suite.goldens_file, saved_form(goldens))
        error = None

    try:
        if not settings.suite:
            raise SetupError("name a suite's file; see `herder smoke --help`")
        suite = read_suite(settings.suite)
        run_until_signal(lambda stopping: first_to_end(stopping.wait(), test()))
    except SetupError as failure:
        error = str(failure)
        raise
    finally:
        if junit:
            write_output(junit, junit_report(Path(settings.suite).stem, results, error))
    failed = sum(bool(result.problems) for result in results)
    print(f"{len(results) - failed} passed, {failed} failed")
    return 128 + signal.SIGINT if error else int(failed > 0)


def _check_files(settings: SmokeSettings, argv: Sequence[str], junit: Path | None) -> None:
    suite = user_path(settings.suite)
    inputs, goldens = [suite, *config_files(SmokeSettings, argv, POSITIONAL)], goldens_beside(suite)
    check_outputs({"--junit": junit}, [*inputs, goldens])
    if settings.update:
        check_outputs({"--update": goldens}, inputs)


async def _test(suite: Suite, settings: SmokeSettings, runner: Runner) -> Goldens | None:
    if url := settings.url or suite.url:
        url = url.strip().rstrip("/").removesuffix("/v1")
        return await runner.run(url if "://" in url else f"http://{url}", settings.api_key)
    if not suite.serve:
        raise SetupError(f"{suite.file} has neither `serve` nor `url`; give --url")
    async with _launched(suite) as (url, api_key):
        return await runner.run(url, settings.api_key or api_key)


@contextlib.asynccontextmanager
async def _launched(suite: Suite) -> AsyncIterator[tuple[str, str | None]]:
    from herder.cli.deployment import deployed

    with tempfile.TemporaryDirectory(prefix="herder-smoke-") as work:
        places = {"{python}": sys.executable, "{here}": str(suite.file.parent), "{work}": work}

        def filled(words: Sequence[str]) -> list[str]:
            for mark, place in places.items():
                words = [word.replace(mark, place) for word in words]
            return list(words)

        if suite.prepare:
            await _prepare(filled(suite.prepare))
        warnings: list[str] = []
        own = OWN_FLAGS | {"--history-path": f"{work}/history.db"}
        given = filled(suite.serve)
        kept = [word for flag in own.items() if flag[0] not in given for word in flag]
        settings = read_serve_settings([*given[:1], *kept, *given[1:]], warnings.append)
        with logging_to(settings, warnings=warnings):
            async with deployed(settings) as deployment:
                await first_to_end(deployment.workers.until_failed(), deployment.until_ready())
                yield deployment.url, settings.client_key


async def _prepare(command: list[str]) -> None:
    try:
        process = await asyncio.create_subprocess_exec(*command, stdin=asyncio.subprocess.DEVNULL)
    except OSError as error:
        raise SetupError(f"the suite's `prepare` cannot be run: {error}") from None
    try:
        if status := await asyncio.wait_for(process.wait(), PREPARE_SECS):
            raise SetupError(f"the suite's `prepare` ended with status {status}")
    except TimeoutError:
        raise SetupError(f"the suite's `prepare` took over {PREPARE_SECS} s") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
