"""Admission: which waiting jobs start now, and in which order.

Waiting jobs are grouped into partitions, which are first in, first out. The planner takes the
next job by these keys, in order:

1. Priority, highest first.
2. Queue, round robin.
3. Tenant, by stride scheduling: the lowest virtual time first.
4. Job id, lowest first.

Read the modules in this order:

- `wait_lists`: where partitions wait, so that a blocked backlog is never scanned.
- `tenants` and `contention`: who competes, and for which meter.
- `fairness`: strides and virtual time.
- `reservations`: capacity reservations, which keep cheap jobs from starving an expensive one.
- `alternatives`: which member of an `AnyOf` a job starts in.
- `rechecks`: when a blocked list is read again.
- `planner`: the loop that combines them. `plan` has its input and output.
"""
