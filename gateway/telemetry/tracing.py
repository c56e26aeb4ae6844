"""One OpenTelemetry span a request, with the GenAI attributes. Imported only when it is configured."""

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from gateway.telemetry.metrics import NONE
from gateway.telemetry.record import RequestRecord


class Tracing:
    def __init__(self, endpoint: str) -> None:
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "verbatim-gateway"}))
        self._provider = TracerProvider(resource=resource)
        url = endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
        self._tracer = self._provider.get_tracer("gateway")
        self._propagator = TraceContextTextMapPropagator()

    def start(self, record: RequestRecord) -> Span:
        """Also makes the span the parent that backends are told of."""
        carrier = {"traceparent": record.traceparent} if record.traceparent else {}
        span = self._tracer.start_span(record.route, self._propagator.extract(carrier), SpanKind.SERVER)
        self._propagator.inject(carrier, set_span_in_context(span))
        record.traceparent = carrier.get("traceparent")
        return span

    def end(self, span: Span, record: RequestRecord) -> None:
        operation = "text_completion" if record.route == "/v1/completions" else "chat"
        span.update_name(operation if record.model == NONE else f"{operation} {record.model}")
        span.set_attributes(
            {
                "gen_ai.operation.name": operation,
                "gen_ai.provider.name": "verbatim-gateway",
                "gen_ai.request.model": record.model,
                "gen_ai.response.model": record.model,
                "gen_ai.response.finish_reasons": record.finish_reasons,
                "gen_ai.usage.input_tokens": record.prompt_tokens,
                "gen_ai.usage.output_tokens": record.completion_tokens,
                "http.route": record.route,
                "http.response.status_code": record.status,
                "gateway.request_id": record.id,
                "gateway.backend": record.backend,
                "gateway.failovers": record.failovers,
            }
        )
        if record.error:
            span.set_attribute("error.type", record.error)
        if record.status >= 500:
            span.set_status(StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        self._provider.shutdown()
