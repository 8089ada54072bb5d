"""The part of the campaign's load that takes signals and continues as new."""

from chaos.workloads import Workload
from headrace import HeadraceError

TURN_COUNT, TURNS_PER_GENERATION = 12, 4


class Sessions(Workload):
    """Runs that must read each signal once and in order, though signals race their restarts."""

    share = 0.0005

    def __init__(self, app, log):
        super().__init__(app, log)
        self._number, self._run = next(self.numbers), None

        @app.task
        async def take_turn(message: int) -> int:
            return message

        @app.workflow
        async def converse(wf, replies: list[int]) -> list[int]:
            for _ in range(TURNS_PER_GENERATION):
                replies.append(await wf.step(take_turn, await wf.wait_for("message")))
            if len(replies) < TURN_COUNT:
                await wf.continue_as_new(replies)
            return replies

        self.converse = converse

    def submit_work(self, rng, count):
        """After an error, the next call repeats the session's requests, which are idempotent."""
        for _ in range(count):
            self._run = self._run or self.converse.using(unique_key=str(self._number)).dispatch([])
            for turn in range(TURN_COUNT):
                self._run.signal("message", turn, event_id=str(turn))
            self.acknowledged[self._number] = self._run
            self._number, self._run = next(self.numbers), None

    def find_violations(self, entries):
        for run in self.acknowledged.values():
            try:
                if (replies := run.result(timeout=30)) != list(range(TURN_COUNT)):
                    yield f"wrong result: run {run.id} read the signals {replies}"
            except (HeadraceError, TimeoutError) as error:
                yield f"lost: run {run.id} ended with {error!r}"
