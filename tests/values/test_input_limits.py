"""The size and depth limits of values, at the boundary and far beyond it."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest

from headrace.domain.errors import InvalidValue
from headrace.serialization import MAX_BYTES, MAX_DEPTH, Codec, Signature, decode_json

pair_signature = Signature(lambda a, b=None: None, "pair")


def nest_value(depth, wrap):
    value = 0
    for _ in range(depth):
        value = wrap(value)
    return value


@pytest.mark.parametrize(
    "make_value",
    [
        lambda size: "x" * (size - 2),
        lambda size: "é" * (size // 2 - 1) + "x" * (size % 2),
        lambda size: ["\0" * 1000, "x" * (size - 6007)],
    ],
    ids=["ascii", "two-byte", "escaped"],
)
def test_size_limit_is_exact(make_value):
    value = make_value(MAX_BYTES)
    assert len(Codec(Any).encode(value, "It").encode()) == MAX_BYTES
    assert pair_signature.decode_arguments(pair_signature.encode_arguments({"a": value}))[1] == {
        "a": value
    }
    with pytest.raises(InvalidValue, match='"a" of "pair" is larger than 16 MiB'):
        pair_signature.encode_arguments({"a": make_value(MAX_BYTES + 1)})


def test_size_limit_applies_to_the_sum_of_all_arguments():
    half = "x" * (MAX_BYTES // 2)
    with pytest.raises(InvalidValue, match='"b" of "pair", with those before it, is larger'):
        pair_signature.encode_arguments({"a": half, "b": half})


def test_many_small_items_pass_up_to_the_size_limit():
    value = [[0] * 1023] * 8191
    assert MAX_BYTES - 4096 < len(Codec(Any).encode(value, "It")) <= MAX_BYTES


@pytest.mark.parametrize(
    "wrap", [lambda inner: [inner], lambda inner: {"k": inner}, lambda inner: (inner,)]
)
def test_depth_limit_is_exact(wrap):
    text = pair_signature.encode_arguments({"a": nest_value(MAX_DEPTH, wrap)})
    assert pair_signature.encode_arguments(pair_signature.decode_arguments(text)[1]) == text
    with pytest.raises(InvalidValue, match='"a" of "pair" is nested deeper than 200 levels'):
        pair_signature.encode_arguments({"a": nest_value(MAX_DEPTH + 1, wrap)})


def test_shared_object_is_checked_at_each_depth():
    shared = nest_value(MAX_DEPTH - 1, lambda inner: [inner])
    with pytest.raises(InvalidValue, match="deeper"):
        Codec(Any).encode([shared, [shared]], "It")


@pytest.mark.parametrize("digits", range(4298, 4303))
@pytest.mark.parametrize("sign", [1, -1])
def test_longest_integers_are_exact_or_rejected(digits, sign):
    number = sign * 10 ** (digits - 1)
    try:
        text = pair_signature.encode_arguments({"a": number})
    except InvalidValue:
        assert digits >= 4300
    else:
        assert decode_json(text) == {"a": number}


def test_input_far_over_a_limit_is_rejected_in_bounded_time_and_memory():
    script = Path(__file__).with_name("oversized_inputs.py")
    process = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
