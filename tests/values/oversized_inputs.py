"""A script that passes inputs far over each limit, with its CPU time and memory capped."""

import dataclasses
import resource
import sys

import pydantic

from headrace.domain import units
from headrace.domain.errors import InvalidValue
from headrace.domain.validation import validate_integer, validate_name, validate_options
from headrace.serialization import Codec, Signature, decode_json
from headrace.tasks.group_template import GroupTemplate

# CPU time, unlike wall time, does not depend on the load of the host.
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_AS, (600 << 20, 600 << 20))


def assert_rejected(cause, function, *args):
    try:
        function(*args)
    except InvalidValue as error:
        assert cause in str(error) and len(str(error)) < 1000, str(error)[:1000]
    else:
        raise AssertionError(cause)


def nest_value(depth, wrap, value=0):
    for _ in range(depth):
        value = wrap(value)
    return value


@dataclasses.dataclass
class Node:
    left: object
    right: object


class Model(pydantic.BaseModel):
    parts: object


signature = Signature(lambda a: None, "one")
huge_text = "1" * 320_000_000
cycle = []
cycle.append(cycle)
for value, cause in [
    (huge_text, "larger"),
    ({huge_text: 1}, "larger"),
    (["x" * 1_000_000] * 1_000_000, "larger"),
    ([10**4000] * 1_000_000, "larger"),
    (nest_value(100, lambda inner: [inner, inner]), "larger"),
    (nest_value(100, lambda inner: Node(inner, inner)), "larger"),
    (nest_value(100, lambda inner: Model(parts=[inner, inner])), "larger"),
    (nest_value(100_000, lambda inner: [inner]), "deeper"),
    (cycle, "contains itself"),
    (1 << 100_000_000, "cannot be sent"),
]:
    assert_rejected(cause, signature.encode_arguments, {"a": value})
    assert_rejected(cause, Codec().encode, value, "It")
assert_rejected("not JSON", decode_json, "[" * 10_000_000)
assert_rejected("not JSON", Codec().decode, '{"a":' * 1_000_000, "It")
assert_rejected("the maximum is 255", validate_name, huge_text, "It")
assert_rejected("no option", validate_options, [huge_text], ["queue"], "It")
assert_rejected("the maximum is 255", GroupTemplate, huge_text, [], "It")
assert_rejected(
    "the maximum is 255", GroupTemplate("t:{a}", ["a"], "It").render_name, {"a": huge_text}
)
assert_rejected("must be from", validate_integer, 1 << 100_000_000, "It")
for parse in (units.parse_duration, units.parse_size, units.parse_rate):
    assert_rejected("must be", parse, huge_text, "It")
    assert_rejected("must be", parse, "1" * 98 + "!", "It")
    assert_rejected("must be", parse, "1/" + "1s" * 48 + "!", "It")
