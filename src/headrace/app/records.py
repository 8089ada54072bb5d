"""The status records in `App`'s results that adapters need and `headrace` does not export."""

from headrace.engine.repositories.listing import Glance
from headrace.monitoring.limit_shares import Shares
from headrace.monitoring.limit_status import CapStatus
from headrace.monitoring.overview import QueueOverview, SupervisorStatus
from headrace.monitoring.tenant_status import TenantStatus
from headrace.monitoring.waits import Wait
from headrace.policy.limits.settings import SETTINGS
from headrace.policy.resources.pool_status import PoolStatus
from headrace.usage.records import USAGE_DIMENSIONS, Point, Prices, UsageDimension

__all__ = [
    "SETTINGS",
    "USAGE_DIMENSIONS",
    "CapStatus",
    "Glance",
    "Point",
    "PoolStatus",
    "Prices",
    "QueueOverview",
    "Shares",
    "SupervisorStatus",
    "TenantStatus",
    "UsageDimension",
    "Wait",
]
