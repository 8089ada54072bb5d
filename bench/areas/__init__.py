"""One module for each area. Each lists its `WORKLOADS` and its `TARGETS`."""

AREAS = (
    "drain",
    "limits",
    "quotas",
    "providers",
    "permits",
    "llm",
    "enqueue",
    "latency",
    "pool",
    "workflows",
    "long_runs",
    "streams",
    "consumers",
    "fleet",
    "blocked",
    "deploys",
    "dashboard",
    "wide",
)
