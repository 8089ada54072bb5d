"""Connections, SQL dialects and migrations."""
