import json
import logging

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from herder.cli.logs import JsonFormatter
from herder.server.tracing import own_resource
from tests.server.rig import eventually
from tests.server.split.fleets import open_fleet

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
SECRET = [{"role": "user", "content": "my secret plan"}]


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    async def Export(self, request, context):
        scopes = (scope for resource in request.resource_spans for scope in resource.scope_spans)
        self.spans += (span for scope in scopes for span in scope.spans)
        return trace_service_pb2.ExportTraceServiceResponse()

    async def trace(self):
        """The request's span, and the others of its trace in the order of their start."""
        (root,) = await eventually(
            lambda: [span for span in self.spans if span.parent_span_id.hex() == CALLER]
        )
        others = [span for span in self.spans if span.trace_id.hex() == TRACE and span is not root]
        assert {span.parent_span_id for span in others} == {root.span_id}
        return root, sorted(others, key=lambda span: span.start_time_unix_nano)


@pytest.fixture
async def collector(monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "20")
    server, collector = grpc.aio.server(), Collector()
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    port = server.add_insecure_port("127.0.0.1:0")
    collector.settings = {"enable_trace": True, "otlp_traces_endpoint": f"127.0.0.1:{port}"}
    await server.start()
    yield collector
    await server.stop(None)


async def test_a_retried_request_has_a_span_for_each_attempt(collector, rig, protocol):
    workers = [await rig.worker(protocol), await rig.worker(protocol)]
    client = await rig.gateway(*workers, policy="passthrough", **collector.settings)
    workers[0].fail(500, "my secret plan")

    reply = await client.chat({"traceparent": f"00-{TRACE}-{CALLER}-01"}, messages=SECRET, stream=True)

    root, spans = await collector.trace()
    assert (root.name, reply.headers["x-request-id"] in str(root)) == ("POST /v1/chat/completions", True)
    legs = [span for span in spans if span.name == "generate"]
    assert [span.status.code for span in legs] == [2, 0]
    assert [event.name for event in legs[1].events] == ["first output"]
    assert ("prompt" in [span.name for span in spans]) == (protocol == "grpc")
    assert workers[1].calls[0].headers["traceparent"] == f"00-{TRACE}-{root.span_id.hex()}-01"
    assert not any(each in str(collector.spans) for each in ("secret", "127.0.0.1:"))


async def test_each_leg_of_a_split_request_has_a_span(collector, rig):
    fleet = await open_fleet(rig, "vllm-grpc", **collector.settings)

    await fleet.client.chat({"traceparent": f"00-{TRACE}-{CALLER}-01"})

    _, spans = await collector.trace()
    ends = {span.name: span.end_time_unix_nano for span in spans}
    assert ends["prompt"] < ends["prefill"] < ends["decode"]
    assert all(TRACE in worker.calls[0].headers["traceparent"] for worker in fleet.workers)


async def test_a_trace_that_its_caller_did_not_sample_is_passed_on_and_not_exported(collector, rig):
    worker = await rig.worker()
    client = await rig.gateway(worker, **collector.settings)

    await client.chat({"traceparent": f"00-{TRACE}-{CALLER}-00"})
    await client.chat({"traceparent": "nonsense"})

    await eventually(lambda: any(span.name.startswith("POST") for span in collector.spans))
    assert TRACE not in {span.trace_id.hex() for span in collector.spans}
    assert [call.headers["traceparent"].split("-")[1] == TRACE for call in worker.calls] == [True, False]


async def test_logs_have_request_ids_and_no_key_prompt_or_address(rig, protocol, caplog):
    caplog.set_level(logging.DEBUG, "herder")
    workers = [await rig.worker(protocol), await rig.worker(protocol)]
    client = await rig.gateway(*workers, api_key="hush-hush", usage_log=True, policy="passthrough")
    await workers[0].stop()

    await client.chat({"x-api-key": "hush-hush", "x-request-id": "mine"}, messages=SECRET)
    await workers[1].stop()
    failed = await client.chat({"x-api-key": "hush-hush"}, messages=SECRET)

    lines = [JsonFormatter().format(record) for record in caplog.records if record.name.startswith("herder")]
    mine = [entry for entry in map(json.loads, lines) if entry.get("request_id") == "mine"]
    assert {entry["target"] for entry in mine} >= {"herder.usage", "herder.server.front"}
    hidden = ("hush-hush", "secret", *(worker.url.partition("://")[2] for worker in workers))
    assert not [
        line for line in (*lines, failed.raw, str(failed.headers)) if any(each in line for each in hidden)
    ]


@pytest.mark.parametrize(("attributes", "name"), [("zone=b", "herder"), ("service.name=gw-eu", "gw-eu")])
def test_the_standard_variable_may_name_the_service(monkeypatch, attributes, name):
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", attributes)
    assert own_resource().attributes["service.name"] == name
