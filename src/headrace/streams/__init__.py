"""Event streams: what jobs and runs publish while they execute.

A stream belongs to a run, or to a job that is not a step. Its events have consecutive ids.
Workers append to it directly, without the admission lock.
"""
