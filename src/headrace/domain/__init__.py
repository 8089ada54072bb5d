"""Records, errors, units and validation that every layer shares."""
