"""Enqueueing, the admission cycle, job transitions and maintenance."""
