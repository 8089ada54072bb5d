"""The hooks that `app/features.py` has registered, and their dispatch.

Registration is per process, not per `App`: any transaction may touch any feature's jobs, so one
that ran with fewer hooks would leave that feature's tables inconsistent.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from msgspec import Struct

from headrace.domain.records import JobKind
from headrace.engine.hooks import ExplainHook, InsertHook, SignalHook


class Features(Struct, frozen=True):
    # Returns the hook classes in call order. Deferred, since an enqueue must not import them.
    load_hook_classes: Callable[[], Sequence[type]]
    insert_hooks: Mapping[JobKind, InsertHook]
    explain_hooks: Mapping[JobKind, ExplainHook]
    signal_hook: SignalHook


_features: Features


def register_features(features: Features) -> None:
    global _features
    _features = features


def get_insert_hook(kind: JobKind) -> InsertHook | None:
    return _features.insert_hooks.get(kind)


def get_explain_hook(kind: JobKind) -> ExplainHook | None:
    return _features.explain_hooks.get(kind)


def get_signal_hook() -> SignalHook:
    return _features.signal_hook


@cache
def _load_hook_classes() -> Sequence[type]:
    return _features.load_hook_classes()


@cache
def _find_subclasses(base: object) -> list[type]:
    return [hook_class for hook_class in _load_hook_classes() if base in hook_class.__mro__]


class HookDispatcher:
    """One instance of each registered hook class, for the duration of one transaction."""

    def __init__(self, transaction: object) -> None:
        self._instances: dict[type, Any] = {
            hook_class: hook_class(transaction) for hook_class in _load_hook_classes()
        }

    def select_hooks[H](self, base: Callable[..., H]) -> list[H]:
        """Return the instances of `base`, a hook protocol or hook class, in call order."""
        return [self._instances[hook_class] for hook_class in _find_subclasses(base)]

    def close(self) -> None:
        """Break the reference cycle with the transaction, so that both are freed at once."""
        self._instances.clear()
