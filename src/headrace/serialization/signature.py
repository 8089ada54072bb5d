"""Encodes a call's arguments as one JSON object, keyed by parameter name, and decodes it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from inspect import Parameter
from typing import Any

import msgspec

from headrace.domain.errors import InvalidValue
from headrace.domain.validation import format_value, suggest_name
from headrace.serialization.annotations import build_codec, get_signature
from headrace.serialization.bounds import MAX_BYTES, build_size_error
from headrace.serialization.decoders import split_object
from headrace.serialization.envelope import MARKER
from headrace.serialization.patched_json import PatchedJson
from headrace.serialization.record_types import encode_json
from headrace.serialization.value import MAX_INT_DIGITS, Codec


class BadArguments(InvalidValue):
    """Stored arguments no longer match the function, as after a deploy that changed it."""


class Signature:
    """The parameters of the function called `name`, without the first `skip`.

    Arguments are stored by name, so a deploy may reorder parameters or add one with a default.
    Those of `*args` and `**kwargs` are stored together, under that parameter's name.
    """

    def __init__(self, fn: Callable[..., Any], name: str, skip: int = 0) -> None:
        self._fn = fn
        self._name = name
        signature = get_signature(fn)
        all_parameters = list(signature.parameters.values())
        if (
            sum(parameter.kind <= Parameter.POSITIONAL_OR_KEYWORD for parameter in all_parameters)
            < skip
        ):
            raise InvalidValue(f'"{name}" must take {skip} positional parameter before its inputs.')
        parameters = all_parameters[skip:]
        self._signature = signature.replace(parameters=parameters)
        self.parameters = tuple(parameter.name for parameter in parameters)

        def select_names(*kinds: object) -> tuple[str, ...]:
            return tuple(parameter.name for parameter in parameters if parameter.kind in kinds)

        self._positional = select_names(Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
        self._keywords = frozenset(
            select_names(Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        )
        self._takes_any_keyword = bool(select_names(Parameter.VAR_KEYWORD))
        self._all_by_keyword = len(self._keywords) == len(parameters)
        self._defaults: dict[str, Any] = (
            {
                parameter.name: parameter.default
                for parameter in parameters
                if parameter.default is not Parameter.empty
            }
            | dict.fromkeys(select_names(Parameter.VAR_POSITIONAL), ())
            | {name: {} for name in select_names(Parameter.VAR_KEYWORD)}
        )
        self._required = frozenset(self.parameters) - self._defaults.keys()

    def bind_arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the given arguments by parameter name. Defaults are not added."""
        arguments = {}
        for name, value in zip(self._positional, args):  # noqa: B905 (a keyword slows `zip`)
            arguments[name] = value
        if kwargs and self._keywords.issuperset(kwargs):
            arguments.update(kwargs)
        if len(arguments) == len(args) + len(kwargs) and arguments.keys() >= self._required:
            return arguments
        # A misspelt keyword is the cause, though `inspect` reports the argument as missing.
        for name in kwargs:
            if name not in self._keywords and not self._takes_any_keyword:
                hint = suggest_name(name, self._keywords)
                kind = "keyword parameter" if name in self.parameters else "parameter"
                raise InvalidValue(f'"{self._name}" has no {kind} {format_value(name)}.{hint}')
        try:
            return self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            call = f"{self._name}({', '.join(self.parameters)})"
            raise InvalidValue(f"Wrong call of {call}: {error}.") from None

    def apply_defaults(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return `arguments` plus the default of each omitted parameter."""
        return {**self._defaults, **arguments}

    def encode_arguments(self, arguments: Mapping[str, Any]) -> str:
        """Return bound `arguments` as JSON. Raises `InvalidValue` if one would decode changed."""
        codecs = self._codecs
        for name, value in arguments.items():
            cls = type(value)
            if cls not in codecs[name].trusted_types or (cls is str and len(value) > MAX_BYTES):
                break
        else:
            try:
                data = encode_json(arguments)
            except ValueError:
                pass  # The loop below raises an error that names the parameter.
            else:
                if len(data) < MAX_INT_DIGITS:
                    return data.decode()
        parts, remaining_bytes = {}, MAX_BYTES
        for name, value in arguments.items():
            data = codecs[name].encode_bytes(value, self._labels[name])
            remaining_bytes -= len(data)
            if remaining_bytes < 0:
                raise build_size_error(f"{self._labels[name]}, with those before it,")
            parts[name] = msgspec.Raw(data)
        return encode_json(parts).decode()

    def decode_arguments(self, text: str) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the `args` and `kwargs` to call the function with. Raises `BadArguments`."""
        codecs = self._codecs
        values: dict[str, Any] = split_object(text)
        has_envelopes = MARKER in text
        for name, raw in values.items():
            if not has_envelopes:
                try:
                    values[name] = codecs[name].decoder(raw)
                    continue
                except Exception:
                    pass
            values[name] = self._decode_argument(name, raw)
        if not values.keys() >= self._required:
            missing = next(name for name in self.parameters if name in self._required - set(values))
            raise BadArguments(
                f'"{self._name}" needs the argument "{missing}", which this call was stored '
                "without. Give the parameter a default, then retry."
            )
        if self._all_by_keyword:
            return (), values
        bound = self._signature.bind_partial()
        bound.arguments.update(self.apply_defaults(values))
        return bound.args, bound.kwargs

    def convert_json_argument(self, value: PatchedJson) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Like `decode_arguments`, for a call whose only argument has the JSON form `value`."""
        [(name, bound)] = self.bind_arguments([value], {}).items()
        argument = value if bound is value else PatchedJson.from_items(bound)  # For `*args`.
        return self.decode_arguments(encode_json({name: msgspec.Raw(argument.encode())}).decode())

    @cached_property
    def result_codec(self) -> Codec:
        """The codec of the return annotation."""
        return build_codec(self._fn, get_signature(self._fn).return_annotation)

    @cached_property
    def _codecs(self) -> dict[str, Codec]:
        # Resolved on first use, when classes that are defined below the function exist too.
        parameters = get_signature(self._fn).parameters
        return {
            name: build_codec(self._fn, parameters[name].annotation, parameters[name].kind)
            for name in self.parameters
        }

    @cached_property
    def _labels(self) -> dict[str, str]:
        return {name: f'The argument "{name}" of "{self._name}"' for name in self.parameters}

    def _decode_argument(self, name: str, raw: msgspec.Raw) -> Any:
        """Decode an argument that may have an envelope, or raise a descriptive error."""
        if name not in self._codecs:
            raise BadArguments(
                f'"{self._name}" has no parameter {format_value(name)}, which this call was '
                "stored with. Put the parameter back, then retry."
            ) from None
        try:
            return self._codecs[name].decode(raw, self._labels[name])
        except InvalidValue as error:
            raise BadArguments(str(error)) from None
