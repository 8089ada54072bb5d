"""Durable workflows, pipelines and state machines.

The top-level modules are the public definitions and handles. `policy` has the pure records and
rules, `execution` replays user code in a worker, and `persistence` records its effects. A run is
charged in `persistence.budget_accounting`, against the limits in `policy.budget`.
"""
