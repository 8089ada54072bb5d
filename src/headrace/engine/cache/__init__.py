"""What a supervisor remembers between admission cycles, and how it is kept consistent.

`transaction.py` has the protocol. The caches of particular tables are in the repositories.
"""
