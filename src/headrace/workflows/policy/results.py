"""How a call's result changes its run's record, and a worker's prediction of that for a step."""

from typing import Final

import msgspec
from msgspec import Raw, Struct

from headrace.domain.records import Meters, Outcome, add_meters
from headrace.workflows.policy.journal import JournalEntry, Problem, RunRecord, count_bytes


def end_call(
    record: RunRecord, entry: JournalEntry, now: float, value: Raw, problem: Problem | None
) -> None:
    entry.ended_at, entry.value, entry.problem, entry.pending = now, value, problem, 0
    record.open_call_count -= 1


def append_result(record: RunRecord, entry: JournalEntry) -> None:
    """Assign the next position to the ended `entry`, as a result that the body has not seen."""
    record.position += 1
    entry.position = record.unseen_results[entry.number] = record.position
    entry.spent = record.spent.copy()


class AwaitedStep(Struct, array_like=True):
    """The arguments of a continuation: a suspended run, and the only call that it awaits."""

    record: RunRecord
    entry: JournalEntry
    cost: Meters  # What the run has paid for the step's attempt.
    clock_offset: float  # Converts the host's monotonic clock to the database's. It errs early.

    def apply_outcome(self, outcome: Outcome, monotonic_now: float) -> None:
        """Change `record` and `entry` as recording the successful `outcome` is expected to."""
        record, result = self.record, outcome.result or "null"
        correction = self.cost | (outcome.charged or {})
        add_meters(correction, self.cost, -1)
        if any(correction.values()):
            add_meters(record.spent.cost, correction)
        record.spent.state_bytes += count_bytes(result)
        end_call(record, self.entry, monotonic_now + self.clock_offset, Raw(result), None)
        append_result(record, self.entry)


class PredictedProgress(Struct, array_like=True):
    """The result of a continuation: `progress`, and what the body was told to produce it."""

    record: RunRecord
    ended_at: float | None  # Of the step's entry.
    progress: Raw


decode_awaited_step: Final = msgspec.json.Decoder(AwaitedStep).decode
decode_predicted_progress: Final = msgspec.json.Decoder(PredictedProgress).decode
