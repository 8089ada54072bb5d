"""The fault campaign (`make chaos`) and the soak (`make soak`)."""

from chaos.cancellations import Cancellations
from chaos.charges import ChargingRuns
from chaos.features import Messages, RunTrees, Schedule
from chaos.holds import HeldResources
from chaos.permits import PermitCalls
from chaos.rollouts import Rollouts
from chaos.sessions import Sessions
from chaos.workloads import (
    AtMostOnce,
    Blocking,
    LeakProbes,
    LongRunning,
    MixedCost,
    Rated,
    Unlimited,
)


def declare_workloads(app, log, version=3, is_audited=None):
    """The whole load. The shares of the plain jobs add up to 1, and the rest comes on top."""
    kinds = [
        Unlimited,
        MixedCost,
        Blocking,
        LongRunning,
        AtMostOnce,
        Rated,
        PermitCalls,
        Cancellations,
        RunTrees,
        Sessions,
        ChargingRuns,
        HeldResources,
        Messages,
        Schedule,
    ]
    groups = [group for kind in kinds for group in kind.groups]
    return [
        *(kind(app, log) for kind in kinds),
        Rollouts(app, log, version, is_audited),
        LeakProbes(app, log, groups),
    ]
