"""Plans, credit and quotas."""

from collections.abc import Mapping
from datetime import datetime
from typing import TYPE_CHECKING, Unpack

from msgspec import UNSET, UnsetType

from headrace.domain.errors import InvalidValue
from headrace.domain.limit_key import (
    format_limit_key,
    is_queue_key,
    parse_limit_key,
)
from headrace.domain.validation import validate_name
from headrace.engine.lock import run_locked
from headrace.policy.limits.settings import GroupOptions, parse_settings
from headrace.tasks.app_core import AppCore, make_async

if TYPE_CHECKING:
    from headrace.monitoring.quota_status import QuotaStatus
    from headrace.monitoring.tenant_status import TenantStatus


class Quotas(AppCore):
    def define_plan(self, name: str, /, **settings: Unpack[GroupOptions]) -> None:
        """Declare a named set of settings, which `set_plan` assigns to a queue or group."""
        name = validate_name(name, "The name of a plan")
        self.registry.declare_plan(name, parse_settings(settings, f'the plan "{name}"'))

    def set_plan(
        self,
        name: str,
        plan: str | None,
        *,
        quota_anchor: datetime | str | UnsetType | None = UNSET,
    ) -> None:
        """Assign `plan` to the limit `name`, or with `None` remove its plan.

        `quota_anchor` is stored as an override, so it outlasts changes of plan. `None` removes it.
        """
        from headrace.app.limit_changes import prepare_plan

        values = {} if quota_anchor is UNSET else {"quota_anchor": quota_anchor}
        run_locked(self.client, prepare_plan(self, name, plan, values))

    def add_credit(
        self, name: str, amounts: int | Mapping[str, int], *, idempotency_key: str | None = None
    ) -> bool:
        """Add credit, which is spent after each period's quota and does not expire.

        Return `False`, and add nothing, if `name` has already been given this `idempotency_key`.
        """
        from headrace.app.limit_changes import prepare_credit

        return run_locked(self.client, prepare_credit(self, name, amounts, idempotency_key))

    def get_quota(self, name: str) -> dict[str, QuotaStatus]:
        """Return the quotas of the limit `name` in their current periods, by meter."""
        from headrace.app.limit_changes import parse_exact_key
        from headrace.monitoring.quota_status import get_quota_status

        key = parse_exact_key(name)
        return self.client.run_read(get_quota_status, key, self.registry.get_local_manifest())

    def get_tenant(self, name: str) -> TenantStatus:
        """Return the limit, credit, fair share and waits of the group `name`."""
        from headrace.monitoring.tenant_status import get_tenant_status

        if is_queue_key(key := parse_limit_key(name)):
            raise InvalidValue(f"A tenant is a group, and not the {format_limit_key(key)}.")
        return self.client.run_read(get_tenant_status, key, self.registry.get_local_manifest())

    aget_tenant = make_async(get_tenant)
    aset_plan = make_async(set_plan)
    aadd_credit = make_async(add_credit)
    aget_quota = make_async(get_quota)
