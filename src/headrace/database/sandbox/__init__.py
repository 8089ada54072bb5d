"""The sandbox's database client, whose writes follow the outcome of a caller's transaction."""
