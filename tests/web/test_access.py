"""Authorization: tokens, sessions and CSRF protection."""

import re
import time

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from headrace import DatabaseUnavailable, InvalidValue
from headrace.web import asgi
from headrace.web.tokens import SESSION_SECONDS, Tokens
from support.web_server import ADMIN, READ, SEND, build_auth_header, serve_site

PUBLIC_ROUTES = {
    *((method, "/healthz") for method in ("GET", "HEAD")),
    *((method, "/sign-in") for method in ("GET", "HEAD", "POST")),
}
READ_ONLY_POST_PATHS = {"/sign-out", "/client/v4/accounts/1/queues/1/messages/peek"}
SEND_ROUTES = {
    ("POST", "/api/messages"),
    ("POST", "/client/v4/accounts/1/queues/1/messages"),
    ("POST", "/client/v4/accounts/1/queues/1/messages/batch"),
}


def iter_routes(routes, prefix=""):
    for route in routes:
        if not isinstance(route, Mount):
            path = prefix + re.sub(r"\{[^}]+\}", "1", route.path)
            yield from ((method, path) for method in route.methods)
        elif route.routes:
            yield from iter_routes(route.routes, prefix + route.path)
        else:
            yield "GET", f"{prefix}{route.path}/theme.css"


@pytest.fixture
def anonymous_client(sqlite_site):
    with httpx.Client(base_url=sqlite_site.url, trust_env=False, verify=False) as client:
        yield client


def sign_in(client, token, **form):
    """Sign in, and return the CSRF header that a POST needs."""
    assert client.post("/sign-in", data={"token": token, **form}).status_code == 303
    return {"X-Headrace-Proof": re.search(r'data-csrf-token="(\w+)"', client.get("/jobs").text)[1]}


def test_every_route_rejects_a_missing_token_or_wrong_role(sqlite_app, anonymous_client):
    routes = set(iter_routes(asgi(sqlite_app, token=ADMIN).routes))
    assert routes > PUBLIC_ROUTES | SEND_ROUTES

    for method, path in sorted(routes - PUBLIC_ROUTES):
        is_read = method in ("GET", "HEAD") or path in READ_ONLY_POST_PATHS
        for headers, expected_status in [
            ({}, 401),
            (build_auth_header("wrong"), 401),
            (build_auth_header(READ), None if is_read else 403),
            (build_auth_header(SEND), None if (method, path) in SEND_ROUTES else 403),
            (build_auth_header(ADMIN), None),
        ]:
            status = anonymous_client.request(method, path, headers=headers).status_code
            assert status < 500, (method, path)
            assert (status if status in (401, 403) else None) == expected_status, (
                method,
                path,
                headers,
            )


def test_health_needs_no_token(anonymous_client):
    assert anonymous_client.get("/healthz").json() == {"status": "ok"}


def test_cookie_is_http_only_and_omits_the_token(anonymous_client):
    cookie = anonymous_client.post("/sign-in", data={"token": ADMIN}).headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=lax" in cookie
    assert ADMIN not in cookie
    assert anonymous_client.get("/jobs").status_code == 200


def test_post_requires_csrf_token_and_same_origin(sqlite_app, anonymous_client):
    csrf_headers, form = sign_in(anonymous_client, ADMIN), {"name": "queue:default"}
    for headers in [
        {},
        {"X-Headrace-Proof": "guess"},
        csrf_headers | {"Sec-Fetch-Site": "cross-site"},
        csrf_headers | {"Sec-Fetch-Site": "same-site"},
    ]:
        assert anonymous_client.post("/limit/pause", data=form, headers=headers).status_code == 403
        assert (
            anonymous_client.post("/api/limit/pause", json=form, headers=headers).status_code == 403
        )
    assert anonymous_client.get("/limit/pause", params=form).status_code == 405
    assert not sqlite_app.limits("queue:default").paused

    assert anonymous_client.post("/limit/pause", data=form, headers=csrf_headers).status_code == 200
    assert sqlite_app.limits("queue:default").paused


def test_session_has_the_role_of_its_token(anonymous_client):
    assert anonymous_client.post("/sign-in", data={"token": SEND}).status_code == 403
    assert anonymous_client.post("/sign-in", data={"token": "wrong"}).status_code == 401
    assert not anonymous_client.cookies

    csrf_headers, form = sign_in(anonymous_client, READ), {"name": "queue:default"}
    assert anonymous_client.post("/limit/pause", data=form, headers=csrf_headers).status_code == 403
    assert "/limit/pause" not in anonymous_client.get("/limit", params=form).text

    [(name, value)] = anonymous_client.cookies.items()
    tampered_headers = {"Cookie": f"{name}={value.replace('read', 'admin')}"}
    assert anonymous_client.get("/jobs", headers=tampered_headers).status_code == 401

    anonymous_client.post("/sign-out", headers=csrf_headers)
    assert anonymous_client.get("/jobs").status_code == 401


def test_sign_out_revokes_only_that_session_on_every_replica(app, site):
    options = {"base_url": site.url, "trust_env": False, "verify": False}
    with (
        serve_site(app) as replica,
        httpx.Client(**options) as first_client,
        httpx.Client(**options) as second_client,
    ):
        csrf_headers, _ = sign_in(first_client, ADMIN), sign_in(second_client, ADMIN)
        [(name, value)] = first_client.cookies.items()
        copied_headers = csrf_headers | {
            "Cookie": f"{name}={value}",
            "Host": first_client.base_url.netloc.decode(),
        }
        assert first_client.get(f"{replica.url}/jobs", headers=copied_headers).status_code == 200

        first_client.post("/sign-out", headers=csrf_headers)
        for server in (site, replica):
            assert (
                first_client.get(f"{server.url}/api/jobs", headers=copied_headers).status_code
                == 401
            )
            assert (
                first_client.post(f"{server.url}/limit/pause", headers=copied_headers).status_code
                == 401
            )
        assert second_client.get("/jobs").status_code == 200
        sign_in(first_client, ADMIN)


def test_outage_rejects_sessions_but_allows_sign_out(sqlite_app, anonymous_client, monkeypatch):
    def raise_unavailable(*_):
        raise DatabaseUnavailable("It is down.")

    csrf_headers = sign_in(anonymous_client, ADMIN)
    monkeypatch.setattr(sqlite_app.client, "run_transaction", raise_unavailable)
    assert anonymous_client.get("/api/openapi.json").status_code == 503
    assert anonymous_client.get("/static/theme.css").status_code == 200
    assert (
        "a copy of its cookie would work"
        in anonymous_client.post("/sign-out", headers=csrf_headers).text
    )
    assert not anonymous_client.cookies


def test_session_is_invalid_after_expiry_or_token_rotation():
    tokens, now = Tokens(ADMIN, None, None), time.time()
    cookie = tokens.create_session("admin", now)
    assert Tokens(ADMIN, None, None).authenticate_session(cookie, now + 60)
    assert not tokens.authenticate_session(cookie, now + SESSION_SECONDS + 1)
    assert not Tokens("another", None, None).authenticate_session(cookie, now)


@pytest.mark.parametrize(
    ("next_path", "location"),
    [
        ("/jobs?state=failed", "/jobs?state=failed"),
        ("//example.com", "/"),
        ("/\\example.com", "/"),
        ("https://example.com", "/"),
    ],
)
def test_sign_in_redirects_only_to_local_paths(anonymous_client, next_path, location):
    response = anonymous_client.post("/sign-in", data={"token": ADMIN, "next_path": next_path})
    assert response.headers["location"] == location


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ({}, "needs a token"),
        ({"token": " "}, "needs a token"),
        ({"token": "same", "read_token": "same"}, "must all differ"),
        ({"token": "two words"}, "no spaces"),
    ],
)
def test_asgi_rejects_missing_or_invalid_tokens(sqlite_app, tokens, message):
    with pytest.raises(InvalidValue, match=message):
        asgi(sqlite_app, **tokens)


def test_pages_forbid_inline_code_and_other_origins(sqlite_site):
    for path in ("/jobs", "/nowhere", "/api/jobs"):
        policy = sqlite_site.client.get(path).headers["content-security-policy"]
        assert "default-src 'none'; script-src 'self';" in policy
        assert "unsafe" not in policy


def test_mounted_app_keeps_authentication_and_prefixes_links(sqlite_app):
    with serve_site(sqlite_app, lambda site: Starlette(routes=[Mount("/ops", site)])) as site:
        page = site.client.get("/ops/jobs").text
        links = set(re.findall(r'(?:href|src|action)="(/[^"]*)"', page))
        assert len(links) > 10
        assert [link for link in links if not link.startswith("/ops/")] == []
        assert site.get("/ops/api/openapi.json")["servers"] == [{"url": "/ops"}]

        del site.client.headers["Authorization"]
        assert site.client.get("/ops/api/jobs").status_code == 401
        assert site.client.get("/ops/healthz").status_code == 200
        response = site.client.post("/ops/sign-in", data={"token": ADMIN})
        assert response.headers["location"] == "/ops/"
        assert "Path=/ops" in response.headers["set-cookie"]
