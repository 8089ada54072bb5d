"""Generates the OpenAPI document from the signatures that validate requests."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from headrace.domain.events import Event
from headrace.web.endpoint import Endpoint
from headrace.web.events import EventStream
from headrace.web.tokens import TOKEN_ENV_VARS, Role


class Problem(msgspec.Struct):
    """Why a request was refused."""

    error: str


_ERROR_RESPONSES = {
    "4XX": "The request was refused, and nothing was changed.",
    "503": "The database is out of reach. A later try may succeed.",
}


def build_document(
    endpoints: Sequence[Endpoint],
    root_path: str,
    get_required_role: Callable[[str, str], Role | None],
) -> dict[str, Any]:
    types = [
        annotation
        for endpoint in endpoints
        for annotation in (endpoint.input_type, _get_response_format(endpoint)[0])
    ]
    (problem, *schemas), components = msgspec.json.schema_components(
        [Problem, *types], ref_template="#/components/schemas/{name}"
    )
    paths: dict[str, dict[str, Any]] = {}
    for endpoint, input_schema, return_schema in zip(
        endpoints, schemas[::2], schemas[1::2], strict=True
    ):
        summary, _, description = (inspect.getdoc(endpoint.function) or "").partition("\n\n")
        media_type = _get_response_format(endpoint)[1]
        roles = dict.fromkeys(["admin", get_required_role(endpoint.method, endpoint.path)])
        operation: dict[str, Any] = {
            "operationId": endpoint.function.__name__,
            "tags": [endpoint.function.__module__.rpartition(".")[2]],
            "summary": summary,
            "description": description,
            "security": [{role: []} for role in roles],
            "parameters": [
                {
                    "name": name,
                    "in": "path",
                    "required": True,
                    "schema": msgspec.json.schema(annotation),
                }
                for name, annotation in endpoint.path_types.items()
            ],
            "responses": {
                "200": {"description": "Done.", "content": {media_type: {"schema": return_schema}}}
            }
            | {
                code: {"description": text, **_wrap_json_content(problem)}
                for code, text in _ERROR_RESPONSES.items()
            },
        }
        if endpoint.method == "POST" and endpoint.input_type.__struct_fields__:
            operation["requestBody"] = _wrap_json_content(input_schema)
        else:
            fields = components.pop(input_schema["$ref"].rpartition("/")[2])
            operation["parameters"] += [
                {
                    "name": name,
                    "in": "query",
                    "required": name in fields["required"],
                    "schema": schema,
                }
                for name, schema in fields["properties"].items()
            ]
        paths.setdefault(endpoint.path, {})[endpoint.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Headrace", "version": "1"},
        "servers": [{"url": root_path or "/"}],
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {
                role: {"type": "http", "scheme": "bearer", "description": f"${variable}"}
                for role, variable in TOKEN_ENV_VARS.items()
            },
        },
    }


def _get_response_format(endpoint: Endpoint) -> tuple[Any, str]:
    """Return the type and the media type of a success."""
    if endpoint.return_type is EventStream:
        return Event, "text/event-stream"
    return endpoint.return_type, "application/json"


def _wrap_json_content(schema: dict[str, Any]) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema}}}
