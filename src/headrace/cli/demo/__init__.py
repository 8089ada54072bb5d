"""The parts of `headrace demo`: a stand-in provider, and an app that calls it."""
