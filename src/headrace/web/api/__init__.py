"""The JSON API. Each function's signature and docstring become its OpenAPI description."""

from headrace.web.api import jobs, limits, monitoring, queues, runs

ENDPOINTS = [
    endpoint for module in (monitoring, limits, queues, jobs, runs) for endpoint in module.endpoints
]
