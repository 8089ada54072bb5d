"""Limits, named like "queue:providers" or "group:tenant:acme"."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, UnsetType

from headrace import App, LimitStatus, QuotaStatus
from headrace.app.records import Shares, TenantStatus
from headrace.web.api.common import PageSize
from headrace.web.endpoint import Endpoints

type Name = Annotated[str, Meta(examples=["queue:default"])]
type Amount = int | str | UnsetType | None
type Rates = str | list[str]

endpoints = Endpoints()


@endpoints.get("/api/limits")
def search_limits(app: App, search: str = "", limit: PageSize = 100) -> list[LimitStatus]:
    """Find limits by any part of their name."""
    return app.search_limits(search, limit)


@endpoints.get("/api/limit")
def get_limit(app: App, name: Name) -> LimitStatus:
    """Show what a limit declares, what overrides that, and its use."""
    return app.limits(name)


@endpoints.get("/api/limit/shares")
def get_shares(app: App, name: Name) -> Shares:
    """Show who holds a limit and who waits for it, by task and tenant."""
    return app.shares(name)


@endpoints.post("/api/limit/set")
def set_limit(
    app: App,
    name: Name,
    concurrency_limit: Amount = UNSET,
    cost_budget: Amount | dict[str, int] = UNSET,
    rate: Rates | UnsetType | None = UNSET,
    cost_rate: Rates | dict[str, Rates] | UnsetType | None = UNSET,
    quota: Rates | dict[str, Rates] | UnsetType | None = UNSET,
    quota_anchor: str | UnsetType | None = UNSET,
    on_quota_exceeded: Literal["fail", "wait"] | UnsetType | None = UNSET,
    max_backlog: Amount = UNSET,
    max_concurrency: Amount = UNSET,
    weight: int | UnsetType | None = UNSET,
    tenant: bool | UnsetType | None = UNSET,
    adaptive: bool | UnsetType | None = UNSET,
    ordered: bool | UnsetType | None = UNSET,
) -> LimitStatus:
    """Override a limit's settings.

    `null` removes an override, and `"unlimited"` is a value. `max_concurrency` belongs to a
    queue's consumer, and may be `"auto"`. `weight`, `tenant`, `adaptive` and `ordered` belong to a
    group. A token bucket is a rate such as `"500/min burst 50"`.
    """
    settings: dict[str, Any] = {
        "concurrency_limit": concurrency_limit,
        "cost_budget": cost_budget,
        "rate": rate,
        "cost_rate": cost_rate,
        "quota": quota,
        "quota_anchor": quota_anchor,
        "on_quota_exceeded": on_quota_exceeded,
        "max_concurrency": max_concurrency,
        "weight": weight,
        "tenant": tenant,
        "adaptive": adaptive,
        "ordered": ordered,
        "max_backlog": max_backlog,
    }
    app.set_limit(
        name, **{setting: value for setting, value in settings.items() if value is not UNSET}
    )
    return app.limits(name)


@endpoints.get("/api/limit/quota")
def get_quota(app: App, name: Name) -> dict[str, QuotaStatus]:
    """Show a limit's quotas in their current periods, by meter."""
    return app.get_quota(name)


@endpoints.get("/api/limit/tenant")
def get_tenant(
    app: App, name: Annotated[str, Meta(examples=["group:tenant:acme"])]
) -> TenantStatus:
    """Show a tenant's limit, credit, share against its weight, and what it waits for."""
    return app.get_tenant(name)


@endpoints.post("/api/limit/plan")
def set_plan(
    app: App, name: Name, plan: str | None, quota_anchor: str | UnsetType | None = UNSET
) -> LimitStatus:
    """Assign a plan that the code defines, or with `null` remove it.

    `quota_anchor` is such as `"2027-01-17T00:00[Europe/Vilnius]"`.
    """
    app.set_plan(name, plan, quota_anchor=quota_anchor)
    return app.limits(name)


@endpoints.post("/api/limit/credit")
def add_credit(
    app: App, name: Name, amounts: dict[str, int], idempotency_key: str | None = None
) -> dict[str, QuotaStatus]:
    """Add credit by meter. A repeated `idempotency_key` adds nothing."""
    app.add_credit(name, amounts, idempotency_key=idempotency_key)
    return app.get_quota(name)


@endpoints.post("/api/limit/pause")
def pause(app: App, name: Name) -> LimitStatus:
    """Start nothing more in a queue or group."""
    app.pause(name)
    return app.limits(name)


@endpoints.post("/api/limit/resume")
def resume(app: App, name: Name) -> LimitStatus:
    """End a pause."""
    app.resume(name)
    return app.limits(name)
