"""Resolves the declarations of all supervisors, and the stored overrides, into effective limits."""

from collections.abc import Mapping, Sequence
from typing import Final, Self

from msgspec.structs import replace

from headrace.domain.limit_key import LimitKey
from headrace.domain.records import JOBS, Meters
from headrace.policy.limits.cap import ConcurrencyCap
from headrace.policy.limits.caps import Caps
from headrace.policy.limits.manifest import AppManifest, match_patterns, sort_patterns
from headrace.policy.limits.quota import QuotaCap
from headrace.policy.limits.settings import (
    LimitAttributes,
    Settings,
    apply_overrides,
    combine_settings,
    list_caps,
    select_attributes,
)
from headrace.policy.limits.state import Limit, LimitRecord

SINGLE_JOB_CAP: Final = ConcurrencyCap(JOBS, 0, 1)  # Of an ordered group.

type LimitRecords = Mapping[str, LimitRecord]
type ResolvedSettings = tuple[Caps, LimitAttributes]


class LimitRules:
    """Where manifests disagree, as in a rolling deploy, the strictest cap applies."""

    def __init__(self, manifests: Sequence[AppManifest]) -> None:
        self.manifests = manifests
        self.declared_keys = {key for manifest in manifests for key in manifest.limits}
        self.patterns = sort_patterns(self.declared_keys)
        # A manifest that lacks a plan has no say in it, so a deploy that adds one applies at once.
        self.plans = {
            name: combine_settings([m.plans[name] for m in manifests if name in m.plans])
            for manifest in manifests
            for name in manifest.plans
        }
        # By the patterns that a key matches and its plan, for the keys with no own settings.
        self._resolved: dict[tuple[tuple[str, ...], str], ResolvedSettings] = {}
        # With no override or plan, by a declared key or else the patterns. Copies share it.
        self._declared: dict[str | tuple[str, ...], ResolvedSettings] = {}

    def copy(self) -> Self:
        """Return these rules, without what they have resolved from stored records."""
        rules = object.__new__(type(self))
        vars(rules).update(vars(self), _resolved={})
        return rules

    def get_declared_settings(self, key: str) -> Settings:
        return self.resolve_settings(key, {})

    def resolve_settings(self, key: str, records: LimitRecords) -> Settings:
        """Precedence: the override of `key`, that of its pattern, the plan, the declaration."""
        matched = match_patterns(key, self.patterns)
        key_overrides = records[key].overrides if key in records else {}
        plan = self.plans.get(self.find_plan_name(key, records), {})
        versions = [
            apply_overrides(declared, key_overrides)
            for manifest in self.manifests
            if (declared := resolve_declaration(key, manifest.limits, matched, records, plan))
            is not None
        ]
        return combine_settings(versions or [key_overrides])

    def find_plan_name(self, key: str, records: LimitRecords) -> str:
        """Return the plan that was set for `key`, else for a pattern that it matches, else ""."""
        keys = (key, *match_patterns(key, self.patterns))
        return next((records[k].plan for k in keys if k in records and records[k].plan), "")

    def build_limit(
        self, key: LimitKey, records: LimitRecords, running: Meters, pending: Meters
    ) -> Limit:
        """Return the effective limit. `records` must contain `key` and every pattern."""
        record, matched = records[key], match_patterns(key, self.patterns)
        has_own_settings = key in self.declared_keys or bool(record.overrides)
        if has_own_settings or (resolved := self._resolved.get((matched, record.plan))) is None:
            if any(records[k].overrides or records[k].plan for k in (key, *matched)):
                resolved = self._resolve_caps(key, records)
            elif not (resolved := self._declared.get(name := key if has_own_settings else matched)):
                resolved = self._declared[name] = self._resolve_caps(key, records)
            if not has_own_settings:
                self._resolved[matched, record.plan] = resolved
        paused = record.paused or any(records[pattern].paused for pattern in matched)
        declared = has_own_settings or bool(matched)
        limit = Limit(key, *resolved, record, running, pending, declared, paused, bool(matched))
        if limit.attributes.adaptive or record.reported_rates:
            limit.update_learned_caps()
        return limit

    def _resolve_caps(self, key: str, records: LimitRecords) -> ResolvedSettings:
        settings = self.resolve_settings(key, records)
        attributes = LimitAttributes(**select_attributes(settings))
        caps = [
            replace(cap, anchor=attributes.quota_anchor) if isinstance(cap, QuotaCap) else cap
            for cap in list_caps(settings)
        ]
        if attributes.ordered:
            caps = [cap for cap in caps if cap.key != SINGLE_JOB_CAP.key or not cap.amount]
            caps.append(SINGLE_JOB_CAP)
        return tuple(caps), attributes


def resolve_declaration(
    key: str,
    limits: Mapping[str, Settings],
    matched: tuple[str, ...],
    records: LimitRecords,
    plan: Settings,
) -> Settings | None:
    """Return the settings of `key` in `limits`, with `plan` and the overrides of its pattern.

    An exact declaration inherits its pattern's attributes. It also inherits the caps if it sets
    only attributes, since declaring a weight must not lift a limit.
    """
    exact = limits.get(key)
    pattern = next((p for p in matched if p != key and p in limits), None)
    if pattern is None:
        return None if exact is None else apply_overrides(exact, plan)
    overrides = records[pattern].overrides if pattern in records else {}
    inherited = apply_overrides(apply_overrides(limits[pattern], plan), overrides)
    if exact is None:
        return inherited
    sets_only_attributes = exact and exact == select_attributes(exact)
    base = inherited if sets_only_attributes else select_attributes(inherited)
    return base | apply_overrides(
        exact, {n: v for n, v in plan.items() if n in exact or n not in base}
    )
