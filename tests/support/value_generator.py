"""Random annotated values, and a description of a value that is stricter than equality."""

import enum
from dataclasses import dataclass, fields, is_dataclass, make_dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from itertools import count
from typing import Any
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import numpy
import pydantic

ZONES = [
    *(None, UTC, timezone(timedelta(hours=-3.5)), timezone(timedelta(hours=1), "CET")),
    *map(ZoneInfo, ["UTC", "Europe/Berlin", "Australia/Lord_Howe"]),
]
# An ordinary time, one that Berlin skips, and one that it repeats.
LOCAL_TIMES = [
    datetime(2027, 1, 8, 9, 0, 0, 1),
    *(datetime(2027, 3, 28, 2, 30), datetime(2027, 10, 31, 2, 30)),
]


class Plan(enum.StrEnum):
    FREE = "free"
    PAID = "paid"


@dataclass(frozen=True)
class Created:
    id: int


@dataclass(frozen=True)
class Deleted:
    id: int


@dataclass(frozen=True)
class Renamed:
    id: int
    name: str = ""


class ValueGenerator:
    """Each `generate_` method returns an annotation and a function that creates a value of it."""

    def __init__(self, random):
        self.random, self._class_numbers = random, count()

    def generate_type(self, depth):
        if depth == 0:
            return self.generate_leaf()
        generators = [
            *(self.generate_container, self.generate_set, self.generate_record_union),
            *(self.generate_dataclass, self.generate_model),
        ]
        return self.random.choice(generators)(depth - 1)

    def generate_leaf(self):
        choice, randrange = self.random.choice, self.random.randrange
        return choice(
            [
                (datetime, self.create_datetime),
                (datetime | None, lambda: choice([None, self.create_datetime()])),
                (datetime | date, lambda: choice([date(2027, 1, 8), self.create_datetime()])),
                (time, lambda: self.create_datetime().timetz()),
                (timedelta, lambda: timedelta(microseconds=randrange(-(10**12), 10**12))),
                (int, lambda: choice([int, numpy.int64, numpy.uint8])(randrange(200))),
                (float, lambda: choice([float, numpy.float32, numpy.float64])(randrange(99) / 7)),
                (bool, lambda: choice([True, numpy.False_])),
                (Decimal, lambda: Decimal(choice(["1.10", "1.1", "-0"]))),
                (Plan, lambda: choice(list(Plan))),
                (UUID | str, lambda: choice([UUID(int=7), str(UUID(int=7)), "text"])),
                (Created | Deleted | Renamed, lambda: choice([Created, Deleted, Renamed])(1)),
                (Any, lambda: choice([{"$headrace": {}, "value": 1}, [1, 1.0, True], "$headrace"])),
            ]
        )

    def generate_container(self, depth):
        item, create = self.generate_type(depth)
        return self.random.choice(
            [
                (list[item], lambda: [create() for _ in range(self.random.randrange(3))]),
                (tuple[item, int], lambda: (create(), 1)),
                (dict[str, item], lambda: {key: create() for key in self.random.sample("abc", 2)}),
                (dict[datetime, item], lambda: {self.create_datetime(): create()}),
            ]
        )

    def generate_set(self, depth):
        def create_times():
            return {self.create_datetime() + timedelta(days=365 * index) for index in range(3)}

        return self.random.choice(
            [
                (set[datetime], create_times),
                (frozenset[Created | Deleted], lambda: frozenset({Deleted(10), Created(9)})),
            ]
        )

    def generate_dataclass(self, depth):
        (first, create_first), (second, create_second) = map(self.generate_type, (depth, 0))
        name = f"Record{next(self._class_numbers)}"
        cls = make_dataclass(name, [("first", first), ("second", second)], frozen=True)
        return cls, lambda: cls(create_first(), create_second())

    def generate_model(self, depth):
        annotation, create = self.generate_type(depth)
        cls = pydantic.create_model(
            f"Model{next(self._class_numbers)}",
            content=(annotation, ...),
            note=(str | None, None),
            token=(UUID, pydantic.Field(default_factory=uuid4)),
        )
        options = [{}, {"note": None}, {"note": "a", "token": UUID(int=1)}]
        return cls, lambda: cls(content=create(), **self.random.choice(options))

    def generate_record_union(self, depth):
        generate = self.random.choice([self.generate_dataclass, self.generate_model])
        (first, create_first), (second, create_second) = generate(depth), generate(depth)
        return first | second, lambda: self.random.choice([create_first, create_second])()

    def create_datetime(self):
        choice = self.random.choice
        return choice(LOCAL_TIMES).replace(tzinfo=choice(ZONES), fold=choice([0, 1]))


def describe_value(value):
    """Return every type, zone, `fold`, set field and key order in `value`, as plain data."""
    if isinstance(value, numpy.generic):
        value = value.item()
    if isinstance(value, pydantic.BaseModel):
        contents = [sorted(value.model_fields_set), describe_value(dict(value))]
    elif is_dataclass(value):
        contents = [describe_value(getattr(value, field.name)) for field in fields(value)]
    elif isinstance(value, dict):
        contents = list(map(describe_value, value.items()))
    elif isinstance(value, list | tuple):
        contents = list(map(describe_value, value))
    elif isinstance(value, set | frozenset):
        contents = sorted(map(describe_value, value), key=repr)
    else:
        contents = repr(value)
    return [type(value).__name__, contents]
