"""Read-only reports on waiting and running work."""
