"""Whatever a deploy file holds, it is read or refused with a printable message."""

import json
import unicodedata

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace import InvalidValue
from headrace.app.deploy_parser import _CONSUMER_KEYS, read_deployment
from headrace.policy.limits.settings import SETTINGS

TOML = b'[[queues.consumers]]\nqueue = "a"\nretry_delay = 1\n[limits.groups.b]\nrate = "1/s"\n'
JSONC = b'{"queues": {"consumers": [{"queue": "a", /* c */ "max_retries": 1,}]}}'

edge_cases = st.sampled_from(
    ["a", "auto", "1/s", "5m", "\x1b[2J", "\ud800", 10**400, 1e308, -1, 0, 1]
)
scalars = edge_cases | st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
names = edge_cases.map(str) | st.sampled_from(
    ["queues", "limits", "env", "name", "consumers", "groups"]
)
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(names, inner), max_leaves=4
)


def make_table_strategy(keys):
    return st.dictionaries(st.sampled_from(list(keys)), values, max_size=2)


limits = st.dictionaries(names, make_table_strategy([*SETTINGS, "retention"]), max_size=1)
documents = st.one_of(
    values,
    make_table_strategy(_CONSUMER_KEYS).map(
        lambda entries: {"queues": {"consumers": [{"queue": "a"} | entries]}}
    ),
    limits.map(lambda entries: {"limits": {"queues": entries}}),
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("deploys")


def assert_parsed_or_rejected(path, content):
    path.write_bytes(content)
    try:
        deployment = read_deployment(path, None)
    except InvalidValue as error:
        assert not {"Cc", "Cs"} & set(map(unicodedata.category, str(error)))
    else:
        assert (
            msgspec.json.decode(msgspec.json.encode(deployment.overrides)) == deployment.overrides
        )


@settings(max_examples=300)
@given(documents)
def test_any_document_is_read_or_refused(directory, document):
    assert_parsed_or_rejected(directory / "wrangler.json", json.dumps(document).encode())


@pytest.mark.parametrize(("name", "content"), [("headrace.toml", TOML), ("wrangler.jsonc", JSONC)])
@given(offset=st.integers(0, 80), deleted_count=st.integers(0, 3), inserted=st.binary(max_size=3))
def test_any_damaged_file_is_read_or_refused(
    directory, name, content, offset, deleted_count, inserted
):
    assert_parsed_or_rejected(
        directory / name, content[:offset] + inserted + content[offset + deleted_count :]
    )
