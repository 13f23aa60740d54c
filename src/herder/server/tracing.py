"""OpenTelemetry spans. They hold ids, names and counts, and no text of a request or an error."""

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from herder import __version__
from herder.core.call import Call
from herder.core.errors import HerderError
from herder.core.spans import Span

EXPORT_SECS = 3.0
_W3C = TraceContextTextMapPropagator()


class Recorded(Span):
    __slots__ = ("_tracer", "span")

    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        self._tracer = tracer
        self.span = span

    def child(self, name: str, **attributes: str | int) -> Span:
        if not self.span.get_span_context().trace_flags.sampled:
            return Span()
        named = {f"herder.{key}": value for key, value in attributes.items()}
        parent = trace.set_span_in_context(self.span, Context())
        return Recorded(self._tracer, self._tracer.start_span(name, parent, attributes=named))

    def event(self, name: str) -> None:
        if self.span.is_recording():
            self.span.add_event(name)

    def end(self, error: BaseException | None = None) -> None:
        if self.span.is_recording():
            if error is not None:
                kind = error.code if isinstance(error, HerderError) else type(error).__name__
                self.span.set_attribute("error.type", kind)
                self.span.set_status(trace.StatusCode.ERROR)
            self.span.end()


def own_resource() -> Resource:
    name = OTELResourceDetector().detect().attributes.get("service.name") or "herder"
    return Resource.create({"service.name": name, "service.version": __version__})


class Tracing:
    """The provider is this gateway's own. The standard OTEL_ variables set its sampler and resource."""

    def __init__(self, endpoint: str) -> None:
        self._provider = TracerProvider(resource=own_resource(), shutdown_on_exit=False)
        exporter = OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https:"), timeout=EXPORT_SECS)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("herder", __version__)

    def begin(self, call: Call, method: str, route: str) -> None:
        """Workers are given this span as their parent."""
        attributes = {"http.request.method": method, "http.route": route, "herder.request_id": call.id}
        caller = _W3C.extract(call.forwarded, Context())
        span = self._tracer.start_span(f"{method} {route}", caller, trace.SpanKind.SERVER, attributes)
        call.forwarded = forwarded = dict(call.forwarded)
        _W3C.inject(forwarded, trace.set_span_in_context(span, Context()))
        call.span = Recorded(self._tracer, span)

    def finish(self, call: Call, status: int, error_code: str) -> None:
        assert isinstance(call.span, Recorded)
        span = call.span.span
        span.set_attributes(
            {
                "http.response.status_code": status,
                "herder.tenant": call.account,
                "gen_ai.usage.input_tokens": call.usage.prompt_tokens,
                "gen_ai.usage.output_tokens": call.usage.completion_tokens,
            }
        )
        if error_code:
            span.set_attribute("error.type", error_code)
            if not 400 <= status < 500:
                span.set_status(trace.StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        """Blocks while the last spans are sent."""
        self._provider.shutdown()
