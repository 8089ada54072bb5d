"""Exposes plain functions as HTTP endpoints, validating requests against their signatures."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Final, Literal, get_args
from urllib.parse import parse_qsl

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from headrace.domain.errors import InvalidValue
from headrace.domain.units import format_size
from headrace.domain.validation import escape_unprintable, format_value, validate_options
from headrace.web.events import EventStream, create_event_response

if TYPE_CHECKING:
    from headrace import App

type Method = Literal["GET", "POST"]
type Serializer = Callable[[Request, Any], Response]

DEFAULT_MAX_BODY_BYTES: Final = 64 * 2**10
LARGE_BODY_BYTES: Final = 32 * 2**20  # Fits the largest value with any whitespace and escaping.
MAX_FIELDS: Final = 500


class Endpoint:
    """A route that calls `function(app, **values)` with values from the path, query or body."""

    def __init__(
        self, method: Method, path: str, function: Callable[..., Any], max_body_bytes: int
    ) -> None:
        self.method, self.path, self.function, self.max_body_bytes = (
            method,
            path,
            function,
            max_body_bytes,
        )
        signature = inspect.signature(function)
        self.path_types = {
            name: signature.parameters[name].annotation for name in re.findall(r"\{(\w+)\}", path)
        }
        self.return_type = signature.return_annotation
        self.input_type = msgspec.defstruct(
            function.__name__.title().replace("_", ""),
            [field for field in _iter_struct_fields(signature) if field[0] not in self.path_types],
            kw_only=True,
            # A misspelt filter would otherwise widen a bulk action.
            forbid_unknown_fields=True,
        )
        fields = msgspec.inspect.type_info(self.input_type).fields  # type: ignore[attr-defined]
        self._list_fields = {
            field.name for field in fields if isinstance(field.type, msgspec.inspect.VarTupleType)
        }

    def create_route(self, app: App, serialize: Serializer, *, accepts_forms: bool) -> Route:
        """Build the route. A POST body is a URL-encoded form if `accepts_forms`, else JSON."""

        def call_function(request: Request, body: bytes) -> Response:
            if self.method == "GET":
                inputs = self._parse_fields(parse_form_fields(request.scope["query_string"]))
            elif request.scope["query_string"]:
                # Ignoring `?dry_run=true` would apply the change.
                raise InvalidValue("A POST takes its values in the body, not in the query.")
            else:
                inputs = (
                    self._parse_fields(parse_form_fields(body))
                    if accepts_forms
                    else self._parse_json(body)
                )
            values = msgspec.structs.asdict(inputs) | self._parse_path(request)
            result = self.function(app, **values)
            if isinstance(result, EventStream):
                return create_event_response(result.run_or_job, request)
            return serialize(request, result)

        async def handle_request(request: Request) -> Response:
            body = await read_body(request, self.max_body_bytes) if self.method == "POST" else b""
            return await run_in_threadpool(call_function, request, body)

        return Route(self.path, handle_request, methods=[self.method], name=self.function.__name__)

    def _parse_path(self, request: Request) -> dict[str, Any]:
        params = request.path_params
        try:
            return {
                name: msgspec.convert(params[name], annotation)
                for name, annotation in self.path_types.items()
            }
        except msgspec.ValidationError:
            raise HTTPException(404) from None

    def _parse_fields(self, fields: Iterable[tuple[str, str]]) -> msgspec.Struct:
        """Convert query or form `fields` to `input_type`. Only a tuple parameter may repeat."""
        values: dict[str, Any] = {}
        for name, text in fields:
            validate_options([name], self.input_type.__struct_fields__, "This request")
            if not text:
                continue  # A form sends its blank fields too.
            if name in self._list_fields:
                values.setdefault(name, []).append(text)
            elif values.setdefault(name, text) != text:
                raise InvalidValue(f"This request gives {format_value(name)} twice.")
        try:
            return msgspec.convert(values, self.input_type, strict=False)
        except msgspec.ValidationError as error:
            raise _make_request_error(error) from None

    def _parse_json(self, body: bytes) -> msgspec.Struct:
        try:
            return msgspec.json.decode(body or b"{}", type=self.input_type)
        except RecursionError:
            raise InvalidValue("This request is nested too deeply.") from None
        except (msgspec.DecodeError, UnicodeError) as error:
            raise _make_request_error(error) from None


class Endpoints(list[Endpoint]):
    """The endpoints of one module, registered with the `get` and `post` decorators."""

    def get[F: Callable[..., Any]](self, path: str) -> Callable[[F], F]:
        return self._make_decorator("GET", path, 0)

    def post[F: Callable[..., Any]](
        self, path: str, max_body_bytes: int = DEFAULT_MAX_BODY_BYTES
    ) -> Callable[[F], F]:
        return self._make_decorator("POST", path, max_body_bytes)

    def _make_decorator[F: Callable[..., Any]](
        self, method: Method, path: str, max_body_bytes: int
    ) -> Callable[[F], F]:
        def register_function(function: F) -> F:
            self.append(Endpoint(method, path, function, max_body_bytes))
            return function

        return register_function


async def read_body(request: Request, max_body_bytes: int) -> bytes:
    """Read the body, raising 413 as soon as it is known to exceed `max_body_bytes`."""
    too_large = HTTPException(
        413, f"The body of this request may be at most {format_size(max_body_bytes)}."
    )
    length = request.headers.get("content-length", "")
    if length.isdecimal() and float(length) > max_body_bytes:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > max_body_bytes:
            raise too_large
    return bytes(body)


def parse_form_fields(encoded: bytes) -> list[tuple[str, str]]:
    """Decode a query string or a URL-encoded form into (name, value) pairs."""
    try:
        fields = parse_qsl(
            encoded.decode(), keep_blank_values=True, errors="strict", max_num_fields=MAX_FIELDS
        )
    except ValueError:
        raise InvalidValue(
            f"A query or a form must be UTF-8, with at most {MAX_FIELDS} fields."
        ) from None
    if any("\0" in text for _, text in fields):
        raise InvalidValue("A query or a form must not hold a NUL character.")
    return fields


def _iter_struct_fields(signature: inspect.Signature) -> Iterator[Any]:
    """Yield `(name, type[, default])` for each parameter after `app`."""
    for parameter in list(signature.parameters.values())[1:]:
        if parameter.kind is parameter.VAR_KEYWORD:
            [typed_dict] = get_args(parameter.annotation)  # As in `**filters: Unpack[Filters]`.
            yield from (
                (name, annotation, None) for name, annotation in typed_dict.__annotations__.items()
            )
        elif parameter.default is parameter.empty:
            yield parameter.name, parameter.annotation
        else:
            yield parameter.name, parameter.annotation, parameter.default


def _make_request_error(error: Exception) -> InvalidValue:
    return InvalidValue(f"This request cannot be used: {escape_unprintable(str(error)[:300])}.")
