"""Accounting of invocations, time and cost."""
