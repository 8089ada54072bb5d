"""Pure decisions, with no I/O and no clock. The engine and the supervisor supply the inputs.

- `admission`: which jobs start now, and in which order tenants are served.
- `limits`: whether a job fits the limits of its queue and groups.
- `resources`: how many workers run, and how much memory a job reserves.
- `retries`: whether a job is retried after an attempt, and the default backoff.
"""
