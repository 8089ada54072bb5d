"""The digest of encoded arguments, and the stored forms that must keep decoding."""

import os
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pydantic
import pytest

from headrace.serialization import Codec, compute_digest
from support.value_generator import Created, Deleted

PRINT_DIGEST = """
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

import msgspec
import pydantic

from headrace.serialization import Signature, compute_digest

@dataclass(frozen=True)
class Team:
    members: frozenset[str]

class Row(msgspec.Struct, array_like=True, tag=True):
    tags: set[str]

class Query(pydantic.BaseModel):
    teams: set[Team]
    tags: pydantic.RootModel[set[str]]
    limit: int = 0
    offset: int = 0

def task(groups: set[frozenset[str]], times: dict[str, datetime], row: Row, query: Query): ...

names = frozenset("abcdefgh")
arguments = {
    "groups": {names - {name} for name in names},
    "times": {name: datetime(2027, 1, 1, tzinfo=ZoneInfo("Asia/Tokyo")) for name in names},
    "row": Row(set(names)),
    "query": Query(teams={Team(names - {name}) for name in names}, tags=names),
}
reordered = {name: arguments[name] for name in set(arguments)}
print("".join(names), compute_digest(Signature(task, "task").encode_arguments(reordered)))
"""


class Update(pydantic.BaseModel):
    name: str | None = None


def test_digest_is_independent_of_the_hash_seed():
    outputs = [
        subprocess.check_output(
            [sys.executable, "-c", PRINT_DIGEST], env=os.environ | {"PYTHONHASHSEED": seed}
        ).split()
        for seed in "12"
    ]
    (first_order, first_digest), (second_order, second_digest) = outputs
    assert first_order != second_order
    assert first_digest == second_digest


def test_digest_is_stable_because_it_is_stored():
    assert compute_digest('{"b":[2,1],"a":"é"}') == "e282c57fbc2ba7ef"


@pytest.mark.parametrize(
    ("annotation", "first", "second"),
    [
        (list[int], [1, 2], [2, 1]),
        (int | float | bool, 1, 1.0),
        (Created | Deleted, Created(1), Deleted(1)),
        (Update, Update(), Update(name=None)),
        (
            datetime,
            *(datetime(2027, 1, 1, tzinfo=zone) for zone in (UTC, ZoneInfo("Europe/London"))),
        ),
    ],
    ids=range(5),
)
def test_values_that_arrive_different_have_different_digests(annotation, first, second):
    encode = Codec(annotation).encode
    assert compute_digest(encode(first, "It")) != compute_digest(encode(second, "It"))


@pytest.mark.parametrize(
    ("annotation", "text", "expected"),
    [
        (datetime, '"2027-01-01T00:00:00Z"', datetime(2027, 1, 1, tzinfo=UTC)),
        (Update, '{"name":null}', Update(name=None)),
        (set[int], "[2,1]", {1, 2}),
        (dict[str, int], '{"$headrace":1,"value":2}', {"$headrace": 1, "value": 2}),
    ],
)
def test_value_that_format_1_stored_still_decodes(annotation, text, expected):
    assert repr(Codec(annotation).decode(text, "It")) == repr(expected)


def test_stored_union_member_survives_a_reordered_union():
    text = Codec(list[Created | Deleted]).encode([Created(1), Deleted(2)], "It")
    assert Codec(list[Deleted | Created]).decode(text, "It") == [Created(1), Deleted(2)]


def test_stored_time_keeps_its_instant_if_the_rules_of_its_zone_change():
    text = '{"$headrace":{"zone":"Asia/Tokyo"},"value":"2027-01-01T12:00:00+08:00"}'
    decoded = Codec(datetime).decode(text, "It")
    assert (decoded.hour, decoded.utcoffset()) == (13, timedelta(hours=9))
