"""The unit of work for a database transaction that holds the admission lock."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Concatenate

from headrace.database.transaction import Transaction
from headrace.engine.cache.transaction import AdmissionCache, CachingTransaction
from headrace.engine.features import HookDispatcher
from headrace.engine.hooks import FlushHook
from headrace.engine.job_state_machine import JobStateMachine
from headrace.engine.repositories.job_counters import JobCounters
from headrace.engine.repositories.limits import LimitRepository
from headrace.engine.repositories.supervisors import SupervisorRegistry
from headrace.engine.wakeups import Wakeups


class AdmissionTransaction:
    """Caches what the transaction reads, and buffers what it changes until its operation returns.

    `tx` must hold the admission lock. `supervisor_id` is empty outside an admission cycle.
    `cache` is what that supervisor keeps between its cycles.
    """

    def __init__(
        self, tx: Transaction, supervisor_id: str = "", cache: AdmissionCache | None = None
    ) -> None:
        self.tx = tx = CachingTransaction(tx, cache)
        self.supervisor_id = supervisor_id
        self.supervisors = SupervisorRegistry(tx, supervisor_id)
        self.limits = LimitRepository(self.supervisors)
        self.counters = JobCounters(tx)
        self.wakeups = Wakeups(tx)
        self.hooks = HookDispatcher(self)
        self.jobs = JobStateMachine(tx, self.supervisors, self.counters, self.wakeups, self.hooks)
        self._feature_state: dict[str, Any] = {}

    @cached_property
    def now(self) -> float:
        return self.tx.now

    def get_feature_state[S](self, feature: str, factory: Callable[[AdmissionTransaction], S]) -> S:
        """Return the object that `feature`'s hooks and commands share, creating it on first use."""
        if feature not in self._feature_state:
            self._feature_state[feature] = factory(self)
        state: S = self._feature_state[feature]
        return state

    def find_feature_state(self, feature: str) -> Any:
        """Return that object, or `None` if the transaction has not used `feature`."""
        return self._feature_state.get(feature)

    def run_operation[**P, T](
        self,
        operation: Callable[Concatenate[AdmissionTransaction, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Call `operation`, then write the buffered changes. Call it once; the caller commits."""
        result = operation(self, *args, **kwargs)
        self.flush_hooks()
        self.wakeups.save_rechecks()
        self.limits.save_changes()
        self.counters.save_changes()
        self.supervisors.save_global_state(self.tx)
        self.wakeups.send_notifications(self.supervisor_id)
        # Both refer back to `self`, so their data would otherwise wait for the garbage collector.
        self.hooks.close()
        self._feature_state.clear()
        return result

    def flush_hooks(self) -> None:
        """Flush until no hook writes anything, since one hook's writes can trigger another."""
        hooks = self.hooks.select_hooks(FlushHook)
        while sum(hook.flush_writes() for hook in hooks):
            pass
