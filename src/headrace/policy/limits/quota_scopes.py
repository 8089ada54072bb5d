"""Which limits may have a quota, so that the jobs of the others never read a limit for one."""

from collections.abc import Iterable
from functools import lru_cache

from headrace.policy.limits.manifest import DeclaredNames


@lru_cache(maxsize=16)
def _compile_scopes(scopes: tuple[str, ...]) -> DeclaredNames:
    return DeclaredNames(frozenset(scopes))


def select_scoped_keys(keys: Iterable[str], scopes: tuple[str, ...]) -> list[str]:
    """Return the `keys` that are among `scopes`, or match a pattern among them."""
    names = _compile_scopes(scopes)
    return [key for key in keys if key in names]
