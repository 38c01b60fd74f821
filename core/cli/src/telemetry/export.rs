//! OpenTelemetry export, over OTLP on HTTP, as the standard variables set it.

use std::collections::HashMap;
use std::env::var;
use std::time::Duration;

use opentelemetry::KeyValue;
use opentelemetry::logs::LoggerProvider;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::{ExporterBuildError, LogExporter, SpanExporter, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::logs::SdkLoggerProvider;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::{Level, Metadata, Subscriber};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::registry::LookupSpan;

use super::client::Client;
use super::decisions::{self, Decisions};
use crate::report;

const NAME: &str = "cloche";
const PARENT: &str = "traceparent";
/// For each kind of record, at the end. A collector that is down must not hold a command up for long.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct Export {
    spans: SdkTracerProvider,
    logs: SdkLoggerProvider,
}

impl Export {
    /// `None` unless an endpoint is set.
    pub fn start() -> Option<Self> {
        if var("OTEL_SDK_DISABLED").is_ok_and(|value| value.eq_ignore_ascii_case("true")) {
            return None;
        }
        let has_endpoint = |signal: &str| {
            let names = ["", signal].map(|signal| format!("OTEL_EXPORTER_OTLP_{signal}ENDPOINT"));
            names.iter().any(|name| var(name).is_ok_and(|url| !url.is_empty()))
        };
        let (has_spans, has_logs) = (has_endpoint("TRACES_"), has_endpoint("LOGS_"));
        let export = (has_spans || has_logs).then(|| Self::new(has_spans, has_logs))?;
        let complain =
            |error: &_| report::say(format_args!("warning: nothing is exported; check OTEL_*: {error}"));
        export.inspect_err(complain).ok()
    }

    pub fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(&self) -> impl Layer<S> + use<S> {
        // Other crates' spans may hold a request's headers.
        let is_exported = |what: &Metadata<'_>| {
            let is_ours = what.target().starts_with(NAME) && *what.level() <= Level::DEBUG;
            is_ours && (what.is_span() || what.target() == decisions::TARGET)
        };
        let spans = tracing_opentelemetry::layer().with_tracer(self.spans.tracer(NAME));
        let spans = spans.with_location(false).with_threads(false).with_tracked_inactivity(false);
        let spans = spans.with_filter(filter_fn(move |what| is_exported(what) && what.is_span()));
        spans.and_then(Decisions(self.logs.logger(NAME)).with_filter(filter_fn(is_exported)))
    }

    /// Does the work in a span, under `TRACEPARENT` and above those of any supervisor that it starts.
    pub fn around<T>(self, work: impl FnOnce() -> T) -> T {
        let verb = std::env::args_os().nth(1).unwrap_or_default();
        let name = format!("{NAME} {}", verb.to_string_lossy().trim_start_matches('_'));
        let (span, propagator) = (tracing::info_span!(NAME, otel.name = name), TraceContextPropagator::new());
        let mut carrier =
            HashMap::<_, _>::from_iter(var("TRACEPARENT").map(|parent| (PARENT.to_owned(), parent)));
        let _ = span.set_parent(propagator.extract(&carrier));
        propagator.inject_context(&span.context(), &mut carrier);
        carrier.remove(PARENT).into_iter().for_each(cloche::runtime::set_trace_parent);

        let result = span.in_scope(work);
        drop(span);
        let ends = [self.spans.shutdown_with_timeout(PATIENCE), self.logs.shutdown_with_timeout(PATIENCE)];
        if ends.iter().any(Result::is_err) || Client::has_failed() {
            report::say("warning: the OpenTelemetry collector did not take all that was sent");
        }
        result
    }

    fn new(has_spans: bool, has_logs: bool) -> Result<Self, ExporterBuildError> {
        let mut resource =
            Resource::builder().with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
        if var("OTEL_SERVICE_NAME").is_err() {
            resource = resource.with_service_name(NAME);
        }
        let (resource, client) = (resource.build(), Client::new());
        let mut spans = SdkTracerProvider::builder().with_resource(resource.clone());
        if has_spans {
            spans = spans.with_batch_exporter(
                SpanExporter::builder().with_http().with_http_client(client.clone()).build()?,
            );
        }
        let mut logs = SdkLoggerProvider::builder().with_resource(resource);
        if has_logs {
            logs = logs
                .with_batch_exporter(LogExporter::builder().with_http().with_http_client(client).build()?);
        }
        Ok(Self { spans: spans.build(), logs: logs.build() })
    }
}
