"""An executable that was built with the feature `otel`, and a collector that reads OTLP."""

import socket

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from support import cloche, serve, wait_until

TOKEN, TRACE, PARENT = "made-up-marigold", "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def ok(_):
    return 200, {}, b""


def received(collector, path, kind):
    return [kind.FromString(request.body) for request in collector.requests if request.path == path]


def spans(collector):
    batches = received(collector, "/v1/traces", ExportTraceServiceRequest)
    return [
        span
        for batch in batches
        for group in batch.resource_spans
        for scope in group.scope_spans
        for span in scope.spans
    ]


def records(collector):
    batches = received(collector, "/v1/logs", ExportLogsServiceRequest)
    return [
        line
        for batch in batches
        for group in batch.resource_logs
        for scope in group.scope_logs
        for line in scope.log_records
    ]


def attributes(record):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in record.attributes}


@pytest.mark.parametrize("tls", [False, True])
def test_a_run_is_one_trace_with_its_decisions_and_no_secret(tls):
    with serve(ok) as api, serve(ok, ["localhost"], tls=tls) as collector:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http{'s' * tls}://localhost:{collector.port}",
            "OTEL_EXPORTER_OTLP_HEADERS": "x-team=blue",
            "TRACEPARENT": f"00-{TRACE}-{PARENT}-01",
            "TOKEN": TOKEN,
        } | ({"SSL_CERT_FILE": str(collector.ca)} if tls else {})
        script = (
            f'curl -H "X-Key: $TOKEN" https://api.test:{api.port}/a?hidden; curl -s http://other.test/; env'
        )
        done = cloche(
            "run", *api.flags, f"--secret=TOKEN@api.test:{api.port}", "--", "sh", "-c", script, env=env
        )
    assert api.requests[0].headers["x-key"] == TOKEN and "OTEL_" not in done.stdout
    for request in collector.requests:
        assert (
            request.headers["x-team"] == "blue"
            and TOKEN.encode() not in request.body
            and b"hidden" not in request.body
        )

    by_id = {span.span_id: span for span in spans(collector)}
    assert {span.trace_id.hex() for span in by_id.values()} == {TRACE}
    assert {"create", "boot", "engine"} <= {span.name for span in by_id.values()}
    allowed, denied = records(collector)
    line, span = [], by_id[allowed.span_id]
    while span:
        line.append(span.name)
        top, span = span, by_id.get(span.parent_span_id)
    assert line == ["connection", "gateway", "sandbox", "cloche supervise", "cloche run"]
    assert top.parent_span_id.hex() == PARENT

    facts = attributes(allowed)
    assert (allowed.event_name, facts["cloche.path"], facts["cloche.port"]) == (
        "cloche.decision",
        "/a",
        api.port,
    )
    assert facts["cloche.secrets"].values[0].string_value == "TOKEN"
    assert (denied.severity_text, attributes(denied)["cloche.reason"]) == ("WARN", "no_matching_rule")


def test_a_detached_sandbox_exports_by_itself_unless_that_is_turned_off():
    with serve(ok, tls=False) as collector:
        env = {"OTEL_EXPORTER_OTLP_LOGS_ENDPOINT": f"http://127.0.0.1:{collector.port}/v1/logs"}
        for name, more in (("off", {"OTEL_SDK_DISABLED": "true"}), ("on", {})):
            cloche("create", "--name", name, env=env | more)
            cloche("exec", name, "--", "curl", f"http://{name}.test/")
        cloche("stop", "off")
        assert [attributes(record)["cloche.host"] for record in wait_until(lambda: records(collector))] == [
            "on.test"
        ]
        assert not spans(collector)


def test_a_collector_that_stalls_costs_a_warning_and_not_the_run():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        done = cloche("run", "--", "echo", "ran", env=env)
    assert done.stdout == "ran\n" and "collector did not take" in done.stderr


def test_a_collector_that_refuses_costs_a_warning():
    with serve(lambda _: (401, {}, b""), tls=False) as collector:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.port}"}
        assert "collector did not take" in cloche("run", "--", "true", env=env).stderr


@pytest.mark.parametrize(("size", "is_taken"), [(60 << 10, True), (65 << 10, False), (64 << 20, False)])
def test_a_collectors_reply_is_bounded(size, is_taken):
    with serve(lambda _: (200, {}, bytes(size)), tls=False) as collector:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.port}"}
        done = cloche("run", "--", "echo", "ran", env=env)
    assert done.stdout == "ran\n" and ("collector did not take" not in done.stderr) == is_taken
