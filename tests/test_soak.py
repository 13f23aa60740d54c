"""The short soak, and that its judgement of replies and of memory can fail."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from soak.apis import APIS, Refused, Wrong
from soak.fleet import POOLS
from soak.kinds import Kind
from soak.leaks import MIB, check_memory
from soak.model import Answer, Model
from soak.report import Report
from soak.user import User


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_thirty_seconds_of_faults_leave_nothing_wrong():
    command = [sys.executable, "-m", "soak", "--seconds", "30"]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.parametrize("stream", [False, True])
async def test_a_wrong_answer_is_a_failure_and_an_explicit_error_is_not(rig, tmp_path, stream):
    model, report, kind = Model(tmp_path), Report(), Kind(POOLS[1], "chat", "text", stream)
    worker = await rig.worker(model=kind.pool.model, tokenizer=model.folder)
    user = User((await rig.gateway(worker, disable_retries=True)).url, model, report)

    async with user.session:
        await user.ask(kind, random.Random(1))
        worker.fail(500)
        await user.ask(kind, random.Random(2))
        assert (report.correct[kind], report.errors.total(), report.failures) == (1, 1, [])
        worker.say(" planted")
        await user.ask(kind, random.Random(3))

    (failure,) = report.failures
    assert "planted" in failure
    report.require_successes([kind])
    assert "only 1 of 3 succeeded" in report.failures[1]


def test_a_stream_needs_its_last_event_or_an_error():
    begun = f"data: {json.dumps({'choices': [{'text': 'a'}]})}\n\n"
    APIS["completions"].read_stream(begun + "data: [DONE]\n\n", Answer())
    with pytest.raises(Refused):
        APIS["completions"].read_stream(begun + 'data: {"error": {"message": "lost"}}\n\n', Answer())
    with pytest.raises(Wrong):
        APIS["completions"].read_stream(begun, Answer())


@pytest.mark.parametrize(
    ("quarters", "passes"), [((100, 150, 160, 161), True), ((100, 110, 120, 130), False)]
)
def test_memory_must_level_off(quarters, passes):
    check_memory([size * MIB for size in quarters], report := Report())
    assert (not report.failures) == passes
