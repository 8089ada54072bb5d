"""A job queue with exact limits, durable workflows, state machines and batch consumers."""

from importlib import import_module
from typing import TYPE_CHECKING

from headrace.app import App
from headrace.domain.errors import (
    BacklogFull,
    BudgetExceeded,
    Cancelled,
    DatabaseError,
    DatabaseUnavailable,
    Fail,
    HeadraceError,
    InvalidEvent,
    InvalidState,
    InvalidValue,
    JobFailed,
    NotFound,
    QuotaExceeded,
    RunFailed,
    Throttled,
    WorkerLost,
)
from headrace.domain.events import Event, JobProgress
from headrace.domain.records import JobStatus, State
from headrace.messaging.batch import Batch, Message
from headrace.messaging.queue import Queue
from headrace.policy.limits.token_bucket import TokenBucket
from headrace.tasks.current_job import CurrentJob, current_job
from headrace.tasks.group_template import AnyOf
from headrace.tasks.job import Job
from headrace.tasks.task import Task
from headrace.usage.records import Usage

# A program that only enqueues does not load these.
_LAZY = {
    "serialization.emit": ("Emit",),
    "tasks.compatibility": ("Incompatibility",),
    "workflows.run": ("Run",),
    "policy.resources.history": ("TaskHistory",),
    "monitoring.demand": ("Demand",),
    "schedules.records": ("ScheduleStatus",),
    "monitoring.limit_status": ("LimitStatus",),
    "messaging.persistence.peek": ("MessageStatus",),
    "messaging.persistence.status": ("QueueStatus",),
    "monitoring.quota_status": ("QuotaStatus",),
    "monitoring.overview": ("Overview",),
    "workflows.persistence.views": ("Call", "RunStatus", "RunTree"),
    "workflows.body": ("Child", "Workflow"),
    "workflows.workflow_definition": ("WorkflowDefinition",),
    "workflows.policy.machine_definition": ("Transition",),
    "workflows.machine": ("Machine", "MachineRun"),
    "workflows.pipeline": ("Pipeline",),
}

if TYPE_CHECKING:
    from headrace.messaging.persistence.peek import MessageStatus
    from headrace.messaging.persistence.status import QueueStatus
    from headrace.monitoring.demand import Demand
    from headrace.monitoring.limit_status import LimitStatus
    from headrace.monitoring.overview import Overview
    from headrace.monitoring.quota_status import QuotaStatus
    from headrace.policy.resources.history import TaskHistory
    from headrace.schedules.records import ScheduleStatus
    from headrace.serialization.emit import Emit
    from headrace.tasks.compatibility import Incompatibility
    from headrace.workflows.body import Child, Workflow
    from headrace.workflows.machine import Machine, MachineRun
    from headrace.workflows.persistence.views import Call, RunStatus, RunTree
    from headrace.workflows.pipeline import Pipeline
    from headrace.workflows.policy.machine_definition import Transition
    from headrace.workflows.run import Run
    from headrace.workflows.workflow_definition import WorkflowDefinition
else:

    def __getattr__(name: str) -> object:
        for module, names in _LAZY.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "AnyOf",
    "App",
    "BacklogFull",
    "Batch",
    "BudgetExceeded",
    "Call",
    "Cancelled",
    "Child",
    "CurrentJob",
    "DatabaseError",
    "DatabaseUnavailable",
    "Demand",
    "Emit",
    "Event",
    "Fail",
    "HeadraceError",
    "Incompatibility",
    "InvalidEvent",
    "InvalidState",
    "InvalidValue",
    "Job",
    "JobFailed",
    "JobProgress",
    "JobStatus",
    "LimitStatus",
    "Machine",
    "MachineRun",
    "Message",
    "MessageStatus",
    "NotFound",
    "Overview",
    "Pipeline",
    "Queue",
    "QueueStatus",
    "QuotaExceeded",
    "QuotaStatus",
    "Run",
    "RunFailed",
    "RunStatus",
    "RunTree",
    "ScheduleStatus",
    "State",
    "Task",
    "TaskHistory",
    "Throttled",
    "TokenBucket",
    "Transition",
    "Usage",
    "WorkerLost",
    "Workflow",
    "WorkflowDefinition",
    "current_job",
]
