"""The journal's records, budgets and machine transitions, with no I/O."""
