"""Field access for record classes, and msgspec's hooks for the types that it does not support."""

import sys
from functools import lru_cache
from os import PathLike, fspath
from types import CoroutineType
from typing import Any, get_origin

import msgspec


def is_record_class(cls: Any) -> bool:
    """Whether `cls` is a Struct, a dataclass, an attrs class or a pydantic model."""
    return isinstance(cls, type) and _get_field_names(cls) is not None


def get_fields(value: Any) -> dict[str, Any] | None:
    """Return the fields of a record by name, or `None` if `value` is not a record."""
    cls: type = type(value)
    if (names := _get_field_names(cls)) is None:
        return None
    values = {name: getattr(value, name, None) for name in names}
    if hasattr(cls, "__pydantic_extra__"):
        values |= value.__pydantic_extra__ or {}
    return values


def set_field(record: Any, name: str, value: Any) -> None:
    """Assign a field without validation, even if `record` is frozen."""
    if isinstance(record, msgspec.Struct):
        msgspec.structs.force_setattr(record, name, value)
    elif name in (getattr(record, "__pydantic_extra__", None) or ()):
        record.__pydantic_extra__[name] = value
    else:
        object.__setattr__(record, name, value)


@lru_cache(maxsize=1024)
def _get_field_names(cls: Any) -> tuple[str, ...] | None:
    if issubclass(cls, msgspec.Struct):
        return tuple(cls.__struct_fields__)
    if hasattr(cls, "__dataclass_fields__"):
        from dataclasses import fields

        return tuple(field.name for field in fields(cls))
    if hasattr(cls, "__pydantic_fields__"):
        return tuple(cls.__pydantic_fields__)
    if hasattr(cls, "__attrs_attrs__"):
        return tuple(field.name for field in cls.__attrs_attrs__)
    return None


def map_aliases(record: Any) -> dict[str, str]:
    """Return the names of the fields of `record` by their JSON aliases."""
    if isinstance(record, msgspec.Struct):
        return dict(zip(record.__struct_encode_fields__, record.__struct_fields__, strict=True))
    return {
        field.validation_alias: name
        for name, field in getattr(type(record), "__pydantic_fields__", {}).items()
        if isinstance(field.validation_alias, str)
    }


def get_tag(record: Any) -> dict[str, Any]:
    """Return the JSON entry that tags a Struct, or `{}` if `record` has none."""
    config = getattr(record, "__struct_config__", None)
    return {config.tag_field: config.tag} if config and config.tag_field else {}


def get_fields_set(value: Any) -> set[str] | None:
    """Return `model_fields_set` itself, or `None` if `value` is not a pydantic model."""
    return getattr(value, "__pydantic_fields_set__", None)


def is_secret(value: Any) -> bool:
    return hasattr(type(value), "get_secret_value")


def is_numpy_scalar_class(cls: type) -> bool:
    """Whether `cls` is a numpy boolean, integer, float or string. numpy is never imported."""
    numpy = sys.modules.get("numpy")
    return (
        numpy is not None
        and issubclass(cls, (numpy.bool_, numpy.integer, numpy.floating, numpy.str_))
        and cls is not numpy.timedelta64  # It is an integer whose unit would be lost.
        and cls is not numpy.longdouble  # A `float` would round it.
    )


def to_builtin(value: Any) -> Any:
    """msgspec's `enc_hook`: convert `value` to types that msgspec can encode."""
    if hasattr(type(value), "__pydantic_serializer__"):
        return value.__pydantic_serializer__.to_python(
            value, mode="json", by_alias=False, round_trip=True, warnings=False, fallback=to_builtin
        )
    if isinstance(value, PathLike):
        return fspath(value)
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    if is_numpy_scalar_class(type(value)):
        return value.item()
    hint = ". An `await` may be missing" if isinstance(value, CoroutineType) else ""
    raise TypeError(f"JSON has no form for a value of type {type(value).__name__}{hint}")


def from_builtin(annotation: Any, value: Any) -> Any:
    """msgspec's `dec_hook`: the reverse of `to_builtin`."""
    cls = get_origin(annotation) or annotation
    if hasattr(cls, "__pydantic_validator__"):
        # A strict model takes a datetime as text only when it reads the JSON itself.
        return cls.__pydantic_validator__.validate_json(msgspec.json.encode(value), by_name=True)
    if isinstance(value, cls):
        return value
    if issubclass(cls, PathLike) or (type(value) in (str, int) and issubclass(cls, type(value))):
        return cls(value)
    if is_numpy_scalar_class(cls) and isinstance(value, int | float):
        return cls(value)
    raise TypeError(f"a value of type {cls.__name__} cannot be made from JSON")


encode_json = msgspec.json.Encoder(enc_hook=to_builtin).encode
