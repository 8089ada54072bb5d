"""Terminal output: Rich renderables and JSON."""
