"""Memory admission, worker allocation and pool sizing."""
