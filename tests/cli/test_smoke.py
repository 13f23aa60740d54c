import asyncio
import json
import shutil
import signal
from pathlib import Path
from xml.etree import ElementTree

import pytest

from herder.cli.main import main
from herder.core.errors import SetupError
from herder.smoke.checks import Absent, Check
from herder.smoke.suite import read_suite
from tests.cli.commands import run, until, until_gone, worker_ports

SUITES = Path(__file__).parents[2] / "smoke"
SUITE = """
cases:
  - name: words
    path: /v1/completions
    body: {prompt: one, max_tokens: 3, logprobs: 0}
    checks:
      - choices[0].text
      - {at: "choices[0].logprobs.token_logprobs", compare: numeric}
      - {at: usage, compare: schema, schema: {required: [total_tokens]}}
  - name: vector
    path: /v1/embeddings
    body: {input: one}
    checks: [{at: "data[0].embedding", compare: cosine}]
"""


@pytest.fixture
async def smoke(rig, tmp_path):
    """Runs a suite against a gateway, and gives the status, the output and the JUnit report."""
    worker = await rig.worker("http")
    client = await rig.gateway(worker)

    async def smoke(*flags, suite=SUITE, encoding="utf-8"):
        (tmp_path / "suite.yaml").write_text(suite, encoding)
        report = tmp_path / "report.xml"
        arguments = "smoke", tmp_path / "suite.yaml", "--url", client.url + "/v1/", "--junit", report, *flags
        status, output, errors = await asyncio.to_thread(run, *arguments)
        return status, output + errors, ElementTree.parse(report).getroot()

    smoke.worker, smoke.goldens = worker, tmp_path / "suite.golden.json"
    return smoke


@pytest.mark.slow
async def test_goldens_are_demanded_written_and_held(smoke):
    status, output, _ = await smoke()
    assert (status, "choices[0].text has no golden" in output) == (1, True)

    assert (await smoke("--update"))[0] == 0
    status, output, report = await smoke(
        suite=SUITE.replace("\n", "\r\n\r\n").replace("cases", "Cases"), encoding="utf-8-sig"
    )
    assert (status, output.splitlines()[-1], report.get("tests")) == (0, "4 passed, 0 failed", "4")

    smoke.worker.say("\x00<wrong>", times=None)
    status, output, report = await smoke()
    assert (status, report.get("failures"), '+"\\u0000' in output) == (1, "1", True)
    assert "differs from its golden" in report.find("testcase/failure").get("message")


@pytest.mark.slow
async def test_an_answer_that_changes_in_a_batch_fails_even_an_update(smoke):
    smoke.worker.say("alone")

    status, output, _ = await smoke("--update")

    assert (status, "differs from the answer given alone" in output, smoke.goldens.exists()) == (
        1,
        True,
        False,
    )


@pytest.mark.parametrize(
    ("suite", "cause"),
    [
        ("", "cases is empty"),
        ("cases: [{name: a, path: /health}]", "checks is empty"),
        ("cases: [{name: a, path: /health, checks: [{compare: cosin}]}]", "cosine"),
        ("cases: [{name: a, path: /health, checks: [{compare: schema}]}]", "asks for something"),
        ("cases: [{name: a, path: /health, checks: ['a[x]']}]", "a place in the reply"),
        ("cases: [{name: a, path: /health, checks: [a]}]", "neither `serve` nor `url`"),
    ],
)
def test_a_suite_that_proves_nothing_fails(tmp_path, capsys, suite, cause):
    (tmp_path / "suite.yaml").write_text(suite)

    status = main(["smoke", str(tmp_path / "suite.yaml"), "--junit", str(tmp_path / "report.xml")])

    assert (status, cause in capsys.readouterr().err) == (1, True)
    assert ElementTree.parse(tmp_path / "report.xml").getroot().get("errors") == "1"


@pytest.mark.parametrize(
    ("comparer", "golden", "value", "passes"),
    [
        ("exact", [1], [1.0], True),
        ("exact", 1, True, False),
        ("numeric", [None, 1.0], [None, 1.0009], True),
        ("numeric", [1.0], [1.002], False),
        ("numeric", [1.0], [1.0, 1.0], False),
        ("cosine", [1, 0], [5, 0.01], True),
        ("cosine", [1, 0], [1, 1], False),
        ("cosine", [0, 0], [0, 0], False),
        ("cosine", [], "text", False),
    ],
)
def test_comparers(comparer, golden, value, passes):
    assert (Check(place="", comparer=comparer).difference(golden, value) is None) == passes


@pytest.mark.slow
@pytest.mark.parametrize("name", ["single", "pd", "epd", "fp8", "moe"])
def test_a_shipped_suite_passes_but_for_a_planted_wrong_golden(start, tmp_path, smollm, name):
    folder = shutil.copytree(SUITES, tmp_path / "smoke")
    goldens = json.loads((folder / f"{name}.golden.json").read_text())
    suite = (folder / f"{name}.yaml").read_text()
    suite = suite.replace("--device,", ", ".join([*worker_ports(3), "--device,"]))
    # A further case gets the wrong golden, so that one launch shows both.
    planted = "  - {name: planted, path: /v1/models, checks: [object]}\n"
    (folder / f"{name}.yaml").write_text(suite + planted)
    (folder / f"{name}.golden.json").write_text(json.dumps(goldens | {"planted": {"object": "wrong"}}))

    running = start("smoke", folder / f"{name}.yaml")
    running.expect(r"\(alone\)", patience=280)
    workers = running.process.children(recursive=True)
    running.expect(r"passed, \d+ failed", patience=280)

    failures = [line for line in running.output.splitlines() if line.startswith("FAIL")]
    assert (running.wait(), failures) == (1, ["FAIL planted (alone)"]), running.output
    until_gone(*(process.pid for process in workers))


@pytest.mark.slow
def test_an_interrupted_run_is_torn_down(start, smollm):
    running = start("smoke", SUITES / "single.yaml")
    (worker,) = until(running.process.children)

    running.signal(signal.SIGINT)

    assert running.wait() == 130
    until_gone(worker.pid)


def test_a_joined_check_that_finds_no_text_has_nothing_to_compare():
    reply = {"events": [{"delta": {"content": None}}, {"delta": {"content": "a"}}]}

    assert Check(place="events[*].delta.content", joined=True).pick(reply) == "a"
    with pytest.raises(Absent):
        Check(place="events[*].delta", joined=True).pick(reply)


def test_one_place_cannot_have_two_goldens(tmp_path):
    checks = '["events[*].delta", {at: "events[*].delta", joined: true}]'
    (tmp_path / "suite.yaml").write_text(f"cases: [{{name: a, path: /health, checks: {checks}}}]")

    with pytest.raises(SetupError, match="both joined and not"):
        read_suite(str(tmp_path / "suite.yaml"))


@pytest.mark.slow
async def test_a_responses_stream_that_fails_is_never_a_golden(smoke):
    case = "{name: a, path: /v1/responses, body: {input: one, stream: true}, checks: ['events[0].type']}"
    smoke.worker.die_after(3, times=None)

    status, output, _ = await smoke("--update", "--copies", 1, suite=f"cases: [{case}]")

    assert (status, "The stream failed" in output, smoke.goldens.exists()) == (1, True, False)
