"""The storage of messages, and the transactions that send, deliver and manage them.

Bodies are written once, in payload chunks of up to 100. A message's id is its chunk's id times 100
plus its index in the chunk. Mutable state is stored separately, in message ranges. So a batch of
100 messages that were sent together costs the database about as much as one job.

A sender may be in a user's long transaction, so it appends to the send log instead of updating the
queue's record. The holder of the admission lock drains that log into the records.
"""
