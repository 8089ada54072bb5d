import enum
import math
import unicodedata
from types import SimpleNamespace
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.domain.errors import InvalidValue
from headrace.domain.validation import (
    escape_unprintable,
    format_value,
    validate_integer,
    validate_name,
    validate_options,
)
from headrace.tasks.group_template import GroupTemplate

any_text = st.text(st.characters(exclude_categories=()))


class Plan(enum.StrEnum):
    FREE = "free"


@pytest.mark.parametrize("name", ["a", "tenant:Žemė 🌊", "'; DROP TABLE x; --", "x" * 255])
def test_any_visible_text_is_a_name(name):
    assert validate_name(name, "The queue") == name


def test_str_subclass_name_is_converted_to_str():
    name = validate_name(Plan.FREE, "The queue")
    assert (type(name), name) == (str, "free")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("", "empty"),
        (7, "must be text"),
        ("x" * 256, "256 characters"),
        ("a\0b", r"contains \\x00"),
        ("a\ud800", r"contains \\ud800"),
        ("a\n", r"contains \\n"),
    ],
    ids=range(6),
)
def test_invalid_name_is_rejected_with_its_cause(name, cause):
    with pytest.raises(InvalidValue, match=f"^The queue .*{cause}"):
        validate_name(name, "The queue")


@given(any_text)
def test_escaped_text_has_no_control_character_or_surrogate(text):
    assert not {unicodedata.category(char) for char in escape_unprintable(text)} & {"Cc", "Cs"}


def test_only_terminal_control_characters_are_escaped():
    assert escape_unprintable("\x1b[2Jé\u202e 🌊\n") == r"\x1b[2Jé\u202e 🌊\n"
    assert escape_unprintable("a\n\rb", keep="\n") == "a\n\\rb"


def test_formatted_value_is_truncated():
    class Broken:
        def __repr__(self):
            raise RuntimeError

    for value in [Broken(), 10**10_000, "x" * 10**6, b"x" * 10**6, [[0] * 1000] * 1000]:
        assert 0 < len(format_value(value)) < 200


def test_unknown_option_is_rejected_with_the_nearest_name():
    validate_options({"queue": 1}, ["queue", "priority"], "A task")
    with pytest.raises(InvalidValue, match='no option "priorty". Did you mean "priority"'):
        validate_options({"priorty": 1}, ["queue", "priority"], "A task")
    with pytest.raises(InvalidValue, match="Its options are: queue, priority"):
        validate_options({"zzz": 1}, ["queue", "priority"], "A task")


@pytest.mark.parametrize("value", [0, 2.0, 2**53])
def test_integral_value_is_converted_to_int(value):
    number = validate_integer(value, "cost")
    assert (type(number), number) == (int, value)


@pytest.mark.parametrize("value", [True, 1.5, math.nan, math.inf, "1", None, -1, 2**53 + 1])
def test_non_integer_or_out_of_range_value_is_rejected(value):
    with pytest.raises(InvalidValue, match=r"^cost must be"):
        validate_integer(value, "cost")


@pytest.mark.parametrize(
    ("text", "value", "expected"),
    [
        ("tenant:{x}", "acme", "tenant:acme"),
        ("tenant:{x}", "{x}", "tenant:{x}"),
        ("{x}-{x}", 7, "7-7"),
        ("{{{x}}}", Plan.FREE, "{free}"),
        ("{x}", UUID(int=1), str(UUID(int=1))),
        ("{x.org.id}", SimpleNamespace(org={"id": 3}), "3"),
    ],
)
def test_template_is_rendered_from_the_arguments(text, value, expected):
    template = GroupTemplate(text, ["x"], "The group")
    assert not template.is_constant
    assert template.render_name({"x": value}) == expected


def test_template_without_fields_is_constant():
    assert GroupTemplate("openai", [], "The group").is_constant


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("t:{tenat}", 'Did you mean "tenant"'),
        ("t:{tenant", "unmatched"),
        ("t:{}", "can be filled"),
        ("t:{tenant!r}", "can be filled"),
        ("t:{tenant[0]}", "can be filled"),
    ],
)
def test_invalid_template_is_rejected_when_it_is_declared(text, cause):
    with pytest.raises(InvalidValue, match=cause):
        GroupTemplate(text, ["tenant"], "The group")


@pytest.mark.parametrize(
    "value",
    [{}, {"id": None}, {"id": ""}, {"id": [1]}, {"id": "\0"}, {"id": "x" * 254}, {"id": 10**5000}],
    ids=range(7),
)
def test_argument_that_renders_an_invalid_name_is_rejected(value):
    with pytest.raises(InvalidValue, match='^The group "t:{x.id}"'):
        GroupTemplate("t:{x.id}", ["x"], "The group").render_name({"x": value})


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*"{}.x:!", "{x}", "{{", "}}"])).map("".join), any_text)
def test_template_agrees_with_str_format_or_is_rejected(text, value):
    try:
        name = GroupTemplate(text, ["x"], "The group").render_name({"x": value})
    except InvalidValue:
        return
    assert name == text.format(x=value) == validate_name(name, "it")
