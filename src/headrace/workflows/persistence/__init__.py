"""Runs in the database.

A run is a job of kind "run", plus a record and a journal. An attempt of that job is an
*activation*: it delivers unseen results to the body, and returns the body's new calls. Between
activations the job is suspended. A *detached* job is a descendant that no call awaits: a child from
`wf.start`, or a job that a step enqueued.

`hooks` reports job events to `coordinator`. That applies activations (`progress`) and finished jobs
(`reconciler`) to the journal (`calls`, `waits`, `journal_writer`), and charges the run for them
(`budget_accounting`).
"""

from typing import Final

# The key of this feature in a transaction, and in the manifest of an app with any workflow.
FEATURE: Final = "runs"
