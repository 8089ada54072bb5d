"""The supervisor: the process that claims jobs and manages a pool of workers."""
