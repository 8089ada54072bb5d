import pytest

from headrace import InvalidValue
from headrace.domain.limit_key import (
    format_limit_key,
    is_pattern,
    make_group_key,
    make_queue_key,
    parse_limit_key,
    select_names,
)


def test_group_name_keeps_its_colons():
    keys = [make_group_key("tenant:acme"), make_queue_key("group:a"), make_group_key("queue:b")]
    assert keys == ["group:tenant:acme", "queue:group:a", "group:queue:b"]
    assert [parse_limit_key(key) for key in keys] == keys
    assert select_names(keys, "group") == ["tenant:acme", "queue:b"]
    assert format_limit_key(keys[0]) == 'group "tenant:acme"'


def test_only_a_group_can_be_a_pattern():
    assert is_pattern(make_group_key("tenant:*"))
    assert not is_pattern(make_queue_key("tenant:*"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [("openai", "named like"), ("task:a", "named like"), (7, "named like"), ("queue:", "empty")],
)
def test_invalid_key_is_rejected_with_its_cause(text, cause):
    with pytest.raises(InvalidValue, match=cause):
        parse_limit_key(text)
