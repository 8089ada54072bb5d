"""Replay of workflow bodies inside a worker."""
