"""The metrics of KV handoffs, under SMG's names where it has one."""

from herder.core.metrics import Metrics

PAIR = ("backend_type", "model", "runtime")


class HandoffMetrics:
    def __init__(self, metrics: Metrics) -> None:
        counter, histogram = metrics.counter, metrics.histogram
        self.prefill = histogram("smg_pd_prefill_duration_seconds", "Prefill legs.", *PAIR)
        self.transfer = histogram(
            "smg_pd_kv_transfer_duration_seconds", "From prefill's end to decode's first token.", *PAIR
        )
        self.first_token = histogram("smg_pd_ttft_seconds", "From dispatch to decode's first token.", *PAIR)
        self.modes = counter("smg_pd_kv_connector_mode_total", "Handoffs begun.", "mode")
        self.bootstrap_failures = counter(
            "smg_pd_bootstrap_failures_total", "Parallel handoffs in which a leg failed before any output."
        )
        self.transfer_failures = counter("smg_pd_kv_transfer_failures_total", "Handoffs that moved no KV.")
        self.outcomes = counter(
            "herder_pd_handoffs_total",
            "Handoffs that moved KV, were empty, or were skipped.",
            "model",
            "outcome",
        )
