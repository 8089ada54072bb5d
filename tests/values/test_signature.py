import functools
import inspect
import math
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, TypedDict, Unpack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.domain.errors import InvalidValue
from headrace.serialization import BadArguments, Signature

if TYPE_CHECKING:
    from decimal import Decimal

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


def encode_call(fn, *args, **kwargs):
    signature = Signature(fn, "task")
    return signature.encode_arguments(signature.bind_arguments(args, kwargs))


def run_call(fn, text):
    args, kwargs = Signature(fn, "task").decode_arguments(text)
    return fn(*args, **kwargs)


FUNCTIONS = [
    lambda: locals(),
    lambda a, b=-1: locals(),
    lambda a, /, b, *, c, d=-1: locals(),
    lambda a=-1, b=-2, /, c=-3: locals(),
    lambda a, b=-1, *rest, c=-2: locals(),
    lambda a, /, b=-1, **more: locals(),
    lambda *rest, **more: locals(),
]


@settings(max_examples=500)
@given(
    st.sampled_from(FUNCTIONS),
    st.lists(st.integers(0, 9), max_size=4),
    st.dictionaries(st.sampled_from(["a", "b", "c", "d", "rest", "more"]), st.integers(0, 9)),
)
def test_stored_call_is_the_call_that_python_would_make(fn, args, kwargs):
    try:
        expected = fn(*args, **kwargs)
    except TypeError:
        with pytest.raises(InvalidValue, match="task"):
            encode_call(fn, *args, **kwargs)
    else:
        assert run_call(fn, encode_call(fn, *args, **kwargs)) == expected
        signature = Signature(fn, "task")
        assert signature.apply_defaults(signature.bind_arguments(args, kwargs)) == expected


def test_only_the_given_arguments_are_stored_by_name():
    assert encode_call(lambda a, b, c=object: None, 1, b="x") == '{"a":1,"b":"x"}'


@pytest.mark.parametrize(
    ("args", "kwargs", "cause"),
    [
        (["a"], {"txet": "b"}, 'no parameter "txet". Did you mean "text"'),
        (["a"], {}, "missing a required argument: 'text'"),
        (["a", "b", "c"], {}, "too many positional"),
        (["a", "b"], {"tenant": "c"}, "multiple values for argument 'tenant'"),
        ([1, "b"], {}, 'argument "tenant" of "task" does not fit str'),
        (["\ud800", "b"], {}, 'argument "tenant" of "task" holds a lone surrogate'),
        (["a", math.nan], {}, 'argument "text" of "task" .*NaN'),
        (["a", 10**5000], {}, 'argument "text" of "task"'),
        (["a", NOON], {}, 'argument "text" of "task" would arrive changed'),
    ],
    ids=range(9),
)
def test_invalid_call_names_the_parameter(args, kwargs, cause):
    def task(tenant: str, text): ...

    with pytest.raises(InvalidValue, match=cause):
        encode_call(task, *args, **kwargs)


def test_variable_arguments_are_decoded_by_their_annotations():
    class Options(TypedDict):
        at: datetime

    def task(*times: datetime, **named: datetime):
        return times, named

    def unpacked(**options: Unpack[Options]):
        return options

    assert run_call(task, encode_call(task, NOON, end=NOON)) == ((NOON,), {"end": NOON})
    assert run_call(unpacked, encode_call(unpacked, at=NOON)) == {"at": NOON}


def test_deploy_may_reorder_parameters_and_add_one_with_a_default():
    assert run_call(lambda b, a, c=3: (a, b, c), encode_call(lambda a, b: None, 1, 2)) == (1, 2, 3)


def test_deploy_that_breaks_a_stored_call_names_the_parameter():
    def retyped(a: int, b: str): ...

    text = encode_call(lambda a, b: None, 1, 2)
    for fn, cause in [
        (lambda a: None, 'no parameter "b"'),
        (lambda a, b, c: None, 'needs the argument "c"'),
        (retyped, 'argument "b" of "task" does not fit str'),
    ]:
        with pytest.raises(BadArguments, match=cause):
            run_call(fn, text)


def test_class_may_be_defined_below_its_task():
    def task(item: Later) -> list[Later]: ...

    signature = Signature(task, "task")

    @dataclass
    class Later:
        n: int

    assert signature.decode_arguments(signature.encode_arguments({"item": Later(1)})) == (
        (),
        {"item": Later(1)},
    )
    assert signature.result_codec.decode('[{"n":2}]', "It") == [Later(2)]


def test_quoted_annotation_is_resolved_through_a_decorator():
    def task(at: "datetime"):  # noqa: UP037
        return at

    wrapped = functools.cache(task)
    assert run_call(wrapped, encode_call(wrapped, NOON)) == NOON


def test_name_imported_only_for_type_checking_affects_no_other_parameter():
    def task(at: datetime, price: Decimal | None = None):
        return at, price

    assert run_call(task, encode_call(task, NOON, None)) == (NOON, None)
    with pytest.raises(InvalidValue, match='"price".*Decimal.*TYPE_CHECKING'):
        encode_call(task, NOON, NOON)


def test_generic_task_takes_json_types():
    def task[T](item: T) -> T:
        return item

    assert run_call(task, encode_call(task, {"a": [1]})) == {"a": [1]}


def test_leading_parameter_can_be_skipped():
    def body(wf: inspect.Signature, topic: str, /): ...

    signature = Signature(body, "flow", skip=1)
    assert signature.parameters == ("topic",)
    assert signature.decode_arguments(
        signature.encode_arguments(signature.bind_arguments(["sun"], {}))
    ) == (("sun",), {})
    with pytest.raises(InvalidValue, match='"flow" must take 1 positional parameter'):
        Signature(lambda *, topic: None, "flow", skip=1)
