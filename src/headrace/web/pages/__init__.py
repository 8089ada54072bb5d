"""The dashboard. A GET returns a page, and a POST returns a toast."""

from headrace.web.pages import jobs, limits, monitoring, queues, runs

ENDPOINTS = [
    endpoint for module in (monitoring, limits, queues, jobs, runs) for endpoint in module.endpoints
]
