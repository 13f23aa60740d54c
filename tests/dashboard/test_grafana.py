"""The Grafana dashboard names only what a gateway exports."""

import json
import re
from collections import defaultdict
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.server.rig import eventually

DASHBOARD = json.loads((Path(__file__).parents[2] / "deploy/grafana/herder.json").read_text())
SCRAPE_LABELS = {"job", "instance"}
PROMQL_WORDS = {"bool", "histogram_quantile", "max", "min", "rate", "sum", "topk"}
SELECTOR = re.compile(r"(\w+)\{([^}]*)\}")
MATCHER = re.compile(r'(\w+)=~?"([^"]*)"')
GROUPING = re.compile(r"by \(([^)]*)\)")


def queries():
    """Each as an expression, and the labels that are read from its result."""
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", []):
            yield target["expr"], re.findall(r"\{\{(\w+)\}\}", target["legendFormat"])
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            yield f"sum by ({label}) ({selector if '{' in selector else selector + '{}'})", [label]


@pytest.fixture
async def exported(rig):
    """Each metric's label sets, from a gateway that has served, retried, migrated and given up."""
    workers = [await rig.worker(kv_events=True) for _ in range(2)]
    client = await rig.gateway(*workers, retry_max_retries=2, max_concurrent_requests=8)
    await client.chat(messages=[{"role": "user", "content": "word " * 100}])
    for fail in (lambda worker: worker.die_after(2), lambda worker: worker.fail(503, times=None)):
        for worker in workers:
            fail(worker)
        await client.chat()
    await eventually(lambda: client.metric("herder_migrations_total"))
    series = defaultdict(list)
    async with client.session.get(client.metrics_url) as reply:
        for family in text_string_to_metric_families(await reply.text()):
            for sample in family.samples:
                series[sample.name].append(sample.labels)
    return series


async def test_every_metric_label_and_value_is_exported(exported):
    for expression, shown in queries():
        grouped = set(re.findall(r"\w+", " ".join(GROUPING.findall(expression))))
        assert set(shown) <= grouped, expression
        # A metric without braces would escape the checks below.
        rest = GROUPING.sub("", SELECTOR.sub("", expression)).replace("$__rate_interval", "")
        assert set(re.findall(r"[a-z_]\w*", rest)) <= PROMQL_WORDS, expression

        selectors = SELECTOR.findall(expression)
        assert selectors, expression
        for name, matchers in selectors:
            assert exported[name], f"{name} is not exported"
            matchers = MATCHER.findall(matchers)
            named = grouped | {label for label, _ in matchers}
            assert named - SCRAPE_LABELS <= exported[name][0].keys(), expression
            for label, value in matchers:
                if not value.startswith("$"):
                    assert any(re.fullmatch(value, labels[label]) for labels in exported[name]), expression


def test_every_panel_reads_the_chosen_data_source():
    (chooser,) = [each for each in DASHBOARD["templating"]["list"] if each["type"] == "datasource"]
    sources = {panel["datasource"]["uid"] for panel in DASHBOARD["panels"] if panel["type"] != "row"}
    assert sources == {f"${{{chooser['name']}}}"}
