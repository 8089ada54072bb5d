"""Tasks, jobs, their options, and the registry of an app's declarations."""
