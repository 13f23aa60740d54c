"""The metrics that dashboards made for SMG ask for."""

from prometheus_client.parser import text_string_to_metric_families

from herder import Gateway, GatewaySettings
from herder.core.metrics import Counter, Gauge, Histogram

ROUTE = "router_type backend_type model endpoint"
CONNECTED = f"{ROUTE} connection_mode"
ENGINE = ("running_requests", "waiting_requests", "token_usage", "gen_throughput", "cache_hit_rate")
LABELS = {
    "http_requests_total http_request_duration_seconds": "method path",
    "http_responses_total": "path status_code error_code",
    "http_connections_active admission_inflight": "",
    "http_rate_limit_total": "result",
    "router_requests_total": f"{CONNECTED} streaming",
    "router_request_duration_seconds": CONNECTED,
    "router_request_errors_total": f"{CONNECTED} error_type",
    "router_ttft_seconds router_tpot_seconds router_generation_duration_seconds": ROUTE,
    "router_tokens_total": f"{ROUTE} token_type",
    "router_upstream_responses_total": "router_type status_code error_code",
    "worker_pool_size": "worker_type connection_mode model",
    "worker_selection_total": "worker_type connection_mode model policy",
    "worker_health worker_requests_active worker_cb_state": "worker",
    "worker_requests_total": "worker model",
    "worker_cb_transitions_total": "worker from to",
    "worker_cb_outcomes_total": "worker outcome",
    "worker_health_checks_total": "worker_type result",
    "worker_errors_total": "worker_type connection_mode error_type",
    "worker_retries_total worker_retries_exhausted_total": "worker_type endpoint",
    " ".join(f"engine_{name}" for name in ENGINE): "worker model dp_rank",
    "pd_prefill_duration_seconds pd_kv_transfer_duration_seconds": "backend_type model runtime",
    "pd_ttft_seconds": "backend_type model runtime",
    "pd_kv_connector_mode_total": "mode",
    "pd_bootstrap_failures_total pd_kv_transfer_failures_total": "",
    "mm_tensors_total mm_tensor_bytes_total": "runtime path",
    "mm_shm_write_failures_total": "runtime",
    "mcp_tool_calls_total": "model tool_name result",
    "mcp_tool_duration_seconds": "model tool_name",
    "cache_aware_policy_branch_total": "branch",
    "kv_event_subscription_failures_total": "worker reason",
}
KINDS = {"total": Counter, "seconds": Histogram}
STATES = ("smg_worker_health", "smg_worker_cb_state")


async def scraped(client):
    async with client.session.get(client.metrics_url) as reply:
        return await reply.text()


async def test_each_is_exported_with_its_kind_and_labels(rig):
    gateway = await rig.stack.enter_async_context(Gateway(GatewaySettings(port=0, prometheus_port=0)))
    text = await scraped(await rig.client(gateway.url, gateway.metrics_url))

    # A scrape shows labels only once something has been counted.
    declared = {one.name: (type(one), set(one.labels)) for one in gateway._services.metrics.read()}
    expected = {
        f"smg_{name}": (KINDS.get(name.rpartition("_")[2], Gauge), set(labels.split()))
        for names, labels in LABELS.items()
        for name in names.split()
    }
    assert {name: declared.get(name) for name in expected} == expected
    assert [name for name in expected if f"# TYPE {name} " not in text] == []


async def test_a_removed_worker_reads_minus_one_for_a_while(rig, monkeypatch):
    monkeypatch.setattr("herder.fleet.metrics.MAX_REMOVED", 2)
    workers = [await rig.worker() for _ in range(3)]
    client = await rig.gateway(*workers)

    async def states():
        samples = [
            one for family in text_string_to_metric_families(await scraped(client)) for one in family.samples
        ]
        return [
            [one.value for one in samples if one.name in STATES and one.labels["worker"] == worker.url]
            for worker in workers
        ]

    for each in await client.workers():
        await client.send("DELETE", f"/workers/{each['id']}")
    await client.until_statuses()
    assert await states() == [[], [-1, -1], [-1, -1]]
    await client.post("/workers", {"url": workers[2].url})
    await client.until_statuses("ready")
    assert await states() == [[], [-1, -1], [1, 0]]
    monkeypatch.setattr("herder.fleet.metrics.REMOVED_SECS", 0)
    assert await states() == [[], [], [1, 0]]
