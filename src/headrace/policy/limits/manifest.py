"""The app manifest, and the matching of limit keys against its group patterns."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from typing import Any

from msgspec import Struct, field

from headrace.domain.limit_key import is_pattern
from headrace.policy.limits.settings import Settings


class CodeIdentity(Struct, frozen=True, omit_defaults=True):
    """What identifies the code of one task or workflow."""

    declaration: str = ""  # A digest of its queue, groups and cost.
    version: str = ""  # A digest of the code that decides which jobs it accepts.
    capabilities: tuple[str, ...] = ()  # For `CodeRequirements.preferences`.


class AppManifest(Struct, omit_defaults=True, dict=True):
    """The declarations of one version of an app. Each supervisor stores its own as JSON."""

    limits: dict[str, Settings]  # By limit key, which may be a pattern.
    queues: list[str] = []  # The queues that the supervisor serves.
    runnable_keys: list[str] = field(default_factory=list, name="tasks")
    keep_finished: float = 0.0  # Seconds.
    features: dict[str, Any] = {}  # The JSON that each feature's hooks need, by feature.
    app_name: str = ""
    code: dict[str, CodeIdentity] = {}  # By runnable key.
    exits_when_drained: bool = False  # Set by `--once` and the sandbox, which wait for no deploy.
    meters: list[str] = []  # Those that its tasks' costs name, other than "units".
    plans: dict[str, Settings] = {}  # By name.

    @cached_property
    def _served(self) -> tuple[frozenset[str], frozenset[str]]:
        return frozenset(self.queues), frozenset(self.runnable_keys)

    def get_code(self, runnable_key: str) -> CodeIdentity:
        return self.code.get(runnable_key) or CodeIdentity()

    def can_run(self, queue: str, runnable_key: str) -> bool:
        return queue in self._served[0] and runnable_key in self._served[1]


def sort_patterns(keys: Iterable[str]) -> tuple[str, ...]:
    """Return the patterns among `keys` in order of precedence, which is longest first."""
    return tuple(sorted(filter(is_pattern, set(keys)), key=lambda key: (-len(key), key)))


@lru_cache(maxsize=4096)
def match_patterns(key: str, patterns: tuple[str, ...]) -> tuple[str, ...]:
    """Return the `patterns` that `key` matches. `*` is the only wildcard."""
    return tuple(p for p in patterns if fnmatchcase(key, p.replace("[", "[[]").replace("?", "[?]")))


class DeclaredNames:
    """A set of limit keys, patterns and declaration digests. A key matches the patterns too."""

    def __init__(self, names: Collection[str]) -> None:
        self._names, self._patterns = names, sort_patterns(names)

    def __contains__(self, name: str) -> bool:
        return name in self._names or bool(match_patterns(name, self._patterns))
