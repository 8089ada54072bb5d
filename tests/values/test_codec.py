import enum
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NewType, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from headrace.domain.errors import InvalidValue
from headrace.serialization import Codec, decode_json

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


class Colour(enum.Enum):
    RED = "red"


class Plan(enum.StrEnum):
    FREE = "free"


@dataclass
class Point:
    x: int
    at: datetime | None = None


@dataclass
class Point3(Point):
    z: int = 0


@dataclass
class Entity:
    id: int
    extra: Any = field(default=None, compare=False)


@dataclass
class Doubling:
    n: int

    def __post_init__(self):
        self.n *= 2


class Order(msgspec.Struct, rename="camel", tag=True):
    order_id: UUID
    points: list[Point]


class Cat(pydantic.BaseModel, strict=True):
    born: datetime
    pet_name: str = pydantic.Field("Tom", alias="petName")


class Dog(pydantic.BaseModel):
    bark: int


class Tag(pydantic.BaseModel):
    id: int = pydantic.Field(alias="ID")
    at: datetime | None = pydantic.Field(None, alias="At")


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


class Upload(pydantic.BaseModel):
    id: int = pydantic.Field(serialization_alias="ID")
    data: bytes = b""


@dataclass
class Home:
    cat: Cat


@dataclass
class Sum:
    terms: list[Sum | Product | int]


@dataclass
class Product:
    terms: list[Sum | Product | int]


class Shipped(msgspec.Struct, rename="camel"):
    sent_at: datetime


class Returned(msgspec.Struct, rename="camel"):
    sent_at: datetime


class Pair(NamedTuple):
    a: int
    b: Decimal


class Row(TypedDict):
    id: int


type Points = list[Point]
type Pet = Cat | Dog
type Json = dict[str, Json] | list[Json] | str | int | None


def round_trip(annotation, value):
    codec = Codec(annotation)
    return codec.decode(codec.encode(value, "It"), "It")


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Any, {"a": [1, 2.5, None, True, "\0\x1b🌊"]}),
        (Any, [2**53 + 1, 10**30, -(10**30), 5e-324]),
        (None, None),
        (int | None, 10**30),
        (bytes, b"\0\xff"),
        (Decimal, Decimal("1.10")),
        (datetime, NOON),
        (date, NOON.date()),
        (timedelta, timedelta(days=1, microseconds=1)),
        (UUID, UUID(int=7)),
        (Path, Path("/a/b")),
        (str | Path, Path("/a/b")),
        (Sum | Product, Product([Product([1, Sum([2])]), 3])),
        (list[Shipped | Returned], [Returned(NOON), Shipped(NOON)]),
        (Colour, Colour.RED),
        (Literal["a"], "a"),
        (NewType("UserId", int), 3),
        (set[int], {1, 2}),
        (tuple[int, str], (1, "a")),
        (Sequence[Point], [Point(1)]),
        (Iterable[int], [1]),
        (dict[int, Point], {1: Point(1, NOON)}),
        (Points, [Point(1)]),
        (Pair, Pair(1, Decimal(2))),
        (Row, {"id": 1}),
        (Order, Order(UUID(int=1), [Point(1)])),
        (Cat, Cat(born=NOON, petName="Max")),
        (list[Cat | Dog], [Dog(bark=1), Cat(born=NOON)]),
        (Pet, Dog(bark=1)),
        (Point | Entity, Entity(1)),
        (Json, {"a": [1, {"b": None}]}),
        (pydantic.HttpUrl, pydantic.HttpUrl("https://example.com/a")),
        (Home, Home(Cat(born=NOON))),
        (Upload, Upload(id=1, data=b"abc")),
    ],
    ids=lambda param: str(param)[:20].encode("ascii", "ignore").decode().replace("\0", ""),
)
def test_value_survives_the_round_trip(annotation, value):
    decoded = round_trip(annotation, value)
    assert (type(decoded), decoded) == (type(value), value)


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (Any, (1, (2,)), [1, [2]]),
        (dict[str, int], defaultdict(int, a=1), {"a": 1}),
        (float, 3, 3.0),
        (str, Plan.FREE, "free"),
        (Colour, "red", Colour.RED),
        (set[int], [2, 1], {1, 2}),
        (dict[int, int], {"1": 2}, {1: 2}),
        (Point, {"x": 1, "at": "2030-01-01T12:00:00Z"}, Point(1, NOON)),
        (Order, {"type": "Order", "orderId": UUID(int=1), "points": []}, Order(UUID(int=1), [])),
        (Dog, {"bark": 1}, Dog(bark=1)),
        (Tag, {"ID": 1, "At": NOON}, Tag(ID=1, At=NOON)),
    ],
)
def test_equivalent_value_decodes_to_the_annotated_type(annotation, value, expected):
    assert repr(round_trip(annotation, value)) == repr(expected)


def test_time_in_a_repeated_hour_keeps_its_instant():
    second_time = datetime(2030, 11, 3, 1, 30, fold=1, tzinfo=ZoneInfo("America/New_York"))
    assert round_trip(datetime, second_time).timestamp() == second_time.timestamp()


@pytest.mark.parametrize(
    ("annotation", "value", "cause"),
    [
        (Any, math.nan, "no NaN"),
        (float, math.inf, "no NaN"),
        (list[float], [1.0, math.nan], "no NaN"),
        (list[float | None], [1.0, math.nan], "no NaN"),
        (Any, NOON, "would arrive changed"),
        (Any, {"a": [{1: 2}]}, r'at \["a"\]\[0\]\[1\], 1 would become "1"'),
        (Any, {1: "a", "1": "b"}, "would arrive changed"),
        (Any, {1, 2}, "would arrive changed"),
        (Any, b"abc", "would arrive changed"),
        (Any, Decimal(1), "would arrive changed"),
        (Any, Colour.RED, "would arrive changed"),
        (Any, Point(1), "would arrive changed"),
        (Any, Dog(bark=1), "would arrive changed"),
        (Any, object(), "no form for a value of type object"),
        (Any, iter([1]), "no form for a value of type list_iterator"),
        (Any, "a\ud800", "lone surrogate"),
        (Any, {"\ud800": 1}, "lone surrogate"),
        (int, "1", "does not fit int"),
        (int, True, "does not fit int"),
        (None, 1, "does not fit None"),
        (float, 2**53 + 1, "would become 9007199254740992.0"),
        (str, b"abc", "would arrive changed"),
        (str, UUID(int=1), "would arrive changed"),
        (bytes, "abcd", "would arrive changed"),
        (set[int], [1, 1], "would arrive changed"),
        (Point, Point3(1, z=2), "would arrive changed"),
        (Point, Point("1"), r"does not fit Point.*\$\.x"),
        (Point, {"x": 1, "y": 2}, "2 would be dropped"),
        (Row, {"id": 1, "name": "a"}, "would be dropped"),
        (Entity, Entity(1, NOON), r"at \.extra"),
        (Doubling, Doubling(1), "2 would become 4"),
        (Login, Login(password="hunter2"), "plain text"),
        (Dog, Dog.model_construct(bark="loud"), "does not fit Dog"),
        (Annotated[int, msgspec.Meta(gt=0)], 0, ">= 1"),
        (Annotated[int, pydantic.Field(gt=0)], 0, "greater than 0"),
        (Callable[[], None], "f", "cannot be made from JSON"),
        (dict[str, int] | Literal[b"a"], {}, "which JSON cannot carry"),
    ],
    ids=lambda param: ascii(param)[:20].partition(" at ")[0].partition(" object")[0],
)
def test_value_that_the_round_trip_would_change_is_rejected(annotation, value, cause):
    with pytest.raises(InvalidValue, match=f"^The result .*{cause}"):
        Codec(annotation).encode(value, "The result")


def build_nested_strategy(leaves, keys):
    return st.recursive(
        leaves, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(keys, inner, max_size=4)
    )


json_leaves = (
    st.none()
    | st.booleans()
    | st.integers(-(10**40), 10**40)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
)
any_leaves = (
    json_leaves
    | st.floats()
    | st.text(st.characters(exclude_categories=()))
    | st.binary()
    | st.dates()
    | st.decimals()
    | st.uuids()
    | st.frozensets(st.integers())
    | st.builds(Point, st.integers())
)


@given(build_nested_strategy(json_leaves, st.text()))
def test_json_types_round_trip_through_any_decoder(value):
    text = Codec(Any).encode(value, "It")
    assert repr(decode_json(text)) == repr(json.loads(text)) == repr(value)
    assert min(text) >= " "


@settings(max_examples=300)
@given(build_nested_strategy(any_leaves, st.text() | st.integers() | st.none() | st.booleans()))
def test_any_value_is_exact_or_rejected(value):
    try:
        text = Codec(Any).encode(value, "It")
    except InvalidValue as error:
        assert str(error).encode()
    else:
        assert repr(decode_json(text)) == repr(value)


@given(st.data())
def test_values_of_the_annotated_type_always_pass(data):
    annotation = data.draw(
        st.sampled_from([Point, Pair, Order, dict[UUID, bytes], list[timedelta], set[Colour]])
    )
    value = data.draw(st.from_type(annotation))
    codec = Codec(annotation)
    text = codec.encode(value, "It")
    assert type(codec.decode(text, "It")) is type(value)
    assert codec.encode(codec.decode(text, "It"), "It") == text


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*'[]{}",:1-.e\\\0\ud800', '"x"', "null", "NaN"])).map("".join))
def test_any_text_is_decoded_or_rejected(text):
    for decode in (decode_json, Codec(Point).decode, Codec(Dog).decode):
        try:
            value = decode(text, "It")
        except InvalidValue as error:
            assert str(error).encode()
        else:
            assert decode is not decode_json or value == json.loads(text)
