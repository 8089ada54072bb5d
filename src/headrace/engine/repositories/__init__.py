"""The engine's SQL, with one module for each group of tables."""
