import json
import re

import pytest

from herder.cli import bench
from herder.cli.main import main
from herder.settings.parse import parse_settings
from herder.settings.sim import SimSettings
from herder.sim.cluster import engine_model
from herder.sim.load import presets
from tests.sim.load.samples import LOG, growing, write

QUICK = ["bench", "--virtual", "--duration", "2"]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bench, "settle_garbage_collector", lambda: None)
    write(tmp_path / "log.jsonl", *LOG)
    write(tmp_path / "agent.json", growing())


def saved(tmp_path, *flags):
    assert main([*flags, "--output", "run.json"]) == 0
    return json.loads((tmp_path / "run.json").read_text())


def test_a_run_is_shown_and_saved(tmp_path, capsys):
    run = saved(tmp_path, *QUICK, "--concurrency", "1", "--prompt-tokens", "600", "--prefill-rate", "500")
    assert (run["format_version"], run["label"], run["workload"]) == (1, "cache_aware", "synthetic")
    assert run["summary"]["ttft_ms"]["p50"] == pytest.approx(200)
    assert re.search(r"Time to first token, ms +mean +200", capsys.readouterr().out)


def test_the_trace_s_format_picks_the_preset_and_flags_change_it(tmp_path):
    agent = saved(tmp_path, *QUICK, "--trace", "agent.json", "--workers", "2", "--speedup", "50")
    assert agent["workload"] == "agent"
    assert agent["setup"]["load"].items() >= {"concurrency": 24, "speedup": 50, "warmup": 0.4}.items()
    log = saved(
        tmp_path, "bench", "--virtual", "--trace", "log.jsonl", "--unscaled", "--max-output-tokens", "5"
    )
    assert (log["workload"], log["summary"]["requests"], log["summary"]["failed"]) == (
        "mooncake (unscaled)",
        3,
        0,
    )


def test_the_printed_flags_give_the_simulator_the_preset_s_fleet(capsys):
    assert main(["bench", "--workload", "prefill_slows_decode", "--workers", "3", "--sim-flags"]) == 0
    settings = parse_settings(SimSettings, capsys.readouterr().out.split(), prog="", description="")
    assert (settings.workers, engine_model(settings)) == (3, presets.PREFILL_SLOWS_DECODE.engine)


def test_a_run_with_no_answer_fails(capsys):
    assert main([*QUICK, "--warmup", "0", "--prefill-rate", "1", "--drain", "1"]) == 1
    assert "16 failed: unanswered" in capsys.readouterr().out


def test_saved_runs_are_compared_with_their_labels_as_text(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    labels = ["[/bold]", r"_$\x$"]
    for number, label in enumerate(labels):
        main([*QUICK, "--label", label, "--output", f"{number}.json"])
    capsys.readouterr()
    assert main(["bench", "--compare", "0.json", "1.json", "--plot", "runs.svg"]) == 0
    assert capsys.readouterr().out.split()[:2] == labels
    picture = (tmp_path / "runs.svg").read_text()
    assert all(label in picture for label in labels)


def test_a_newer_format_is_refused(tmp_path, capsys):
    write(tmp_path / "new.json", {"format_version": 2})
    assert main(["bench", "--compare", "new.json"]) == 1
    assert "new.json: format version 2 needs a newer Herder" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give a server's URL, --virtual or --compare"),
        ("server.invalid --virtual", "not both"),
        ("server.invalid --policy random", "--policy needs --virtual"),
        ("--virtual --policy cache_awre", "did you mean cache_aware"),
        ("--virtual --policy plugin", "--policy plugin needs a gateway"),
        ("--virtual --workload agent", "--workload agent needs --trace"),
        ("--virtual --workload agent --trace log.jsonl", "a trace for --workload mooncake"),
        ("--virtual --trace agent.json --rate 5", "--rate does not apply to the workload agent"),
        ("--virtual --trace agent.json --max-prompt-tokens 5", "every prompt is over 5 tokens"),
        ("--virtual --rate 5 --concurrency 5", "--rate or --concurrency, not both"),
        ("--virtual --warmup 20", "leaves nothing to score"),
        ("--virtual --output nowhere/run.json", "there is no folder nowhere"),
        ("--compare agent.json", "agent.json: not a run saved by"),
        ("--compare agent.json --rate 5", "--rate needs a URL or --virtual"),
    ],
)
def test_mistakes_are_named(flags, message, capsys):
    assert main(["bench", *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_a_baseline_fails_a_run_that_is_worse(tmp_path, capsys):
    saved(tmp_path, *QUICK, "--step-ms", "10")

    def against(*flags):
        return main([*QUICK, "--baseline", "run.json", *flags])

    assert [against("--step-ms", step) for step in ("10", "8", "20")] == [0, 0, 1]
    assert "Regression. Time per token, p50" in capsys.readouterr().out
    assert against("--step-ms", "20", "--tolerance", "2") == 0
    assert against("--step-ms", "10", "--prompt-tokens", "7") == 1
    assert "another workload" in capsys.readouterr().out


def test_a_missing_or_empty_baseline_fails(tmp_path, capsys):
    run = saved(tmp_path, *QUICK)
    (tmp_path / "nothing.json").write_text(json.dumps(run | {"summary": run["summary"] | {"requests": 0}}))
    (tmp_path / "empty.json").touch()

    for name in "nothing.json", "empty.json", "absent.json":
        assert main([*QUICK, "--baseline", name]) == 1
        assert name in capsys.readouterr().err
