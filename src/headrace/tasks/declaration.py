"""The queue, groups and cost that a task or workflow declares, which its waiting jobs follow."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Final

from msgspec.structs import replace

from headrace.domain.errors import InvalidValue
from headrace.domain.records import CodeRequirements, JobSpec, StoredJob
from headrace.serialization import Signature
from headrace.tasks.code_identity import compute_code_digest
from headrace.tasks.group_template import is_constant_entry
from headrace.tasks.options import Arguments, JobOptions

FOLLOWED_OPTIONS: Final = ("queue", "concurrency_group", "cost_units", "step_groups")


def add_call_options(current: tuple[str, ...], options: Iterable[str]) -> tuple[str, ...]:
    """Return `JobSpec.call_options` after a call of `using` with `options`."""
    return tuple(name for name in FOLLOWED_OPTIONS if name in current or name in options)


class Declaration:
    """`compute_spec` applies options to a call's arguments. Without a `signature`, it gets none."""

    def __init__(
        self,
        app_name: str,
        options: JobOptions,
        compute_spec: Callable[[JobOptions, Arguments], JobSpec],
        signature: Signature | None = None,
    ) -> None:
        self._app_name, self._options = app_name, options
        self._compute_spec, self._signature = compute_spec, signature
        self._constant_specs: dict[tuple[str, ...], JobSpec] = {}  # By `call_options`.

    @cached_property
    def digest(self) -> str:
        """Computed on first use, when the helpers that a cost function calls exist too."""
        options, partition = self._options, self._get_constant_spec(()).partition
        templates = [[group.text for group in entry] for entry in options.groups]
        return compute_code_digest(
            partition.runnable_key, partition.limit_keys, templates, options.costs
        )

    @cached_property
    def code(self) -> CodeRequirements:
        """The requirements of a new job."""
        return CodeRequirements(self._app_name, (self.digest,))

    def build_spec(self, args: str, call_options: tuple[str, ...]) -> JobSpec:
        """Return the spec for the stored `args`, less `call_options`. Raises `InvalidValue`."""
        options, signature = self._omit_options(call_options), self._signature
        if signature is None or options.is_constant:
            return self._get_constant_spec(call_options)
        arguments = signature.bind_arguments(*signature.decode_arguments(args))
        return self._compute_spec(options, signature.apply_defaults(arguments))

    def try_build_spec(self, job: StoredJob) -> tuple[JobSpec, str]:
        """Implements `engine.redeclaration.SpecBuilder`."""
        try:
            return self.build_spec(job.args, job.spec.call_options), ""
        except InvalidValue as error:
            return self._get_constant_spec(job.spec.call_options), str(error)

    def _get_constant_spec(self, call_options: tuple[str, ...]) -> JobSpec:
        """Return the part of the spec that depends on no argument."""
        if (spec := self._constant_specs.get(call_options)) is None:
            options = self._omit_options(call_options)
            groups = tuple(filter(is_constant_entry, options.groups))
            costs = {meter: cost for meter, cost in options.costs.items() if not callable(cost)}
            spec = self._compute_spec(replace(options, groups=groups, costs=costs), {})
            self._constant_specs[call_options] = spec
        return spec

    def _omit_options(self, call_options: tuple[str, ...]) -> JobOptions:
        options = self._options
        if "concurrency_group" in call_options:
            options = replace(options, groups=())
        return replace(options, costs={}) if "cost_units" in call_options else options
