import re
from pathlib import Path

from herder.api import embeddings, limits, parameters
from herder.api.completions import dialect as completions
from herder.api.generate import dialect as generate


def section(title):
    page = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
    return page.split(f"\n## {title}\n")[1].split("\n## ")[0]


def names(text):
    return set(re.findall(r"`(\w+)`", text))


def test_every_hint_is_listed():
    assert names(section("Hints")) >= parameters.HINTS


def test_every_parameter_that_needs_an_http_worker_is_listed():
    listed = names(section("Parameters that need an HTTP worker"))
    assert parameters.CHAT_RELAY_ONLY.keys() <= listed
    for dialect in (completions, generate, embeddings):
        assert dialect.RELAY_ONLY.keys() <= listed


def test_every_limit_is_stated():
    stated = set(re.findall(r"\d[\d,]*\d", section("Limits")))
    counts = [
        most for name, most in vars(limits).items() if name.startswith("MAX_") and isinstance(most, int)
    ]
    assert {f"{most:,}" for most in counts} <= stated
