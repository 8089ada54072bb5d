"""No request causes a 500 response."""

import socket
from urllib.parse import quote

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from headrace import App
from headrace.web import api, pages
from support.programs import find_free_port
from support.web_server import ADMIN, build_auth_header, serve_site

EDGE_CASE_VALUES = [
    "",
    " ",
    "-1",
    "1e999",
    "9" * 5000,
    "\x00",
    "\x1b[2J",
    "%",
    "'",
    "*",
    "é" * 300,
    "group:*",
]


@pytest.fixture
def get_valid_values(app, site):
    """Real ids and names, so that a request gets past "not found"."""

    @app.workflow
    async def idle(wf):
        await wf.wait_for("never")

    app.queue("events").send(1)
    job, run = app.task(name="noop")(lambda: None).enqueue(), idle.dispatch()

    def get_values(path):
        return {
            "id": run.id if "/run" in path else job.id,
            "verb": "retry",
            "name": "queue:events" if "/limit" in path else "events",
            "queue": "events",
            "setting": "cost_rate",
            "mode": "fixed",
            "bodies": [1],
        }

    return get_values


def test_generated_requests_get_responses_that_match_the_schema(site, get_valid_values):
    schema = schemathesis.openapi.from_dict(site.get("/api/openapi.json"))
    schema.validate()
    checks = [not_a_server_error, response_schema_conformance]
    operations = [result.ok() for result in schema.get_all_operations()]
    assert len(operations) == len(api.ENDPOINTS)

    for operation in operations:
        modes = [operation.as_strategy(generation_mode=m) for m in schemathesis.GenerationMode]

        @settings(max_examples=10, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
        @given(st.one_of(modes))
        def check_operation(case):
            case.call_and_validate(
                base_url=site.url, headers=build_auth_header(ADMIN), checks=checks
            )

        check_operation()


def test_edge_case_value_in_any_field_causes_no_server_error(site, get_valid_values):
    for endpoint in [*pages.ENDPOINTS, *api.ENDPOINTS]:
        fields = endpoint.input_type.__struct_fields__
        values = get_valid_values(endpoint.path)
        valid_values = {name: values[name] for name in fields if name in values}
        path, is_json = endpoint.path.format(**values), endpoint.path.startswith("/api/")
        location = "params" if endpoint.method == "GET" else "json" if is_json else "data"
        for name in endpoint.path_types:
            for value in EDGE_CASE_VALUES[1:]:
                edge_case_path = endpoint.path.format(**values | {name: quote(value)})
                assert site.client.request(endpoint.method, edge_case_path).status_code < 500, (
                    edge_case_path[:50]
                )
        for name in fields:
            for value in EDGE_CASE_VALUES:
                request_options = {location: valid_values | {name: value}}
                response = site.client.request(endpoint.method, path, **request_options)
                assert response.status_code < 500, (path, name, value[:20])


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"{", 400, "truncated"),
        (b"[]", 400, "Expected `object`"),
        (b'{"name": "\xff"}', 400, "cannot be used"),
        (b'{"name": "\\ud800"}', 400, "cannot be used"),
        (b'{"name": "queue:default", "cost_budget": NaN}', 400, "malformed"),
        (b'{"name": "queue:default", "cost_budget": 1' + b"0" * 30 + b"}", 400, "must be from"),
        (b'{"name": ' + b"[" * 30_000, 400, "cannot be used"),
        (b" " * 70_000, 413, "at most 64KiB"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_malformed_body_is_rejected_with_the_reason(sqlite_site, body, status, message):
    response = sqlite_site.client.post("/api/limit/set", content=body)
    assert response.status_code == status
    assert message in response.json()["error"]


def test_oversized_content_length_is_rejected_before_the_body(sqlite_site):
    address = sqlite_site.client.base_url
    with socket.create_connection((address.host, address.port), timeout=30) as connection:
        connection.sendall(
            b"POST /sign-in HTTP/1.1\r\nHost: x\r\nContent-Length: 9999999999\r\n\r\n"
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_oversized_chunked_body_is_rejected(sqlite_site):
    chunks = (b" " * 10_000 for _ in range(8))
    assert sqlite_site.client.post("/api/limit/set", content=chunks).status_code == 413


def test_database_outage_returns_503_without_the_password():
    app = App(f"postgresql://ops:hunter2@127.0.0.1:{find_free_port()}/jobs")
    app.client.timeout = 0.1
    with serve_site(app) as site:
        for path in ("/healthz", "/metrics", "/api/jobs", "/jobs"):
            response = site.client.get(path)
            assert response.status_code == 503
            assert "hunter2" not in response.text
        assert "127.0.0.1" not in site.client.get("/healthz").text
