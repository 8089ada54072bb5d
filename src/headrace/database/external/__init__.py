"""Statements that run inside a transaction that the caller owns."""
