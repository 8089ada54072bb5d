"""A supervisor that runs admission cycles but no jobs, for deterministic tests of the engine."""

import secrets

from headrace.domain.records import ExitReason, Outcome
from headrace.engine import announcements
from headrace.engine.cycle import CycleRequest, run_admission_cycle
from headrace.engine.repositories import supervisors
from headrace.engine.transaction import AdmissionTransaction

DEAD_SUPERVISOR_IDS = set()


class FakeAllocator:
    """A pool that is only a number of free slots."""

    def __init__(self, free_slots):
        self.free_slots, self.refusal_reasons = free_slots, {}

    def allocate_slots(self, partition, count, limited):
        if not self.free_slots:
            self.refusal_reasons[partition.placement_key] = "every worker is busy"
        count = min(count, self.free_slots)
        self.free_slots -= count
        return count

    def has_capacity(self):
        return self.free_slots > 0

    def accepts_successors(self, partition):
        return False

    def list_handover_claims(self, partition):
        return None

    def deduct_peer_memory(self, get_reserved_bytes):
        pass

    def get_reserved_bytes(self):
        return {}

    def is_freeing_capacity(self, partition):
        return False

    def can_run(self, partition):
        return True

    is_served = can_run

    def expects_capacity(self, partition):
        return not self.free_slots


class FakeSupervisor:
    """It holds its claimed jobs until `finish_jobs` is called."""

    def __init__(self, client, manifest):
        self.client, self.manifest, self.id = client, manifest, secrets.token_hex(8)
        self.metadata, self.serial = supervisors.SupervisorMetadata("here", 1), 0
        self.cache = announcements.create_admission_cache()
        client.database.is_supervisor_dead = lambda id, lease_expired: id in DEAD_SUPERVISOR_IDS
        self.held, self.attempts, self.started_ids, self.notified_others = {}, [], set(), False
        self.client.run_transaction(
            "admission",
            lambda tx: supervisors.register_supervisor(tx, self.id, manifest, self.metadata, 1e9),
        )

    def expire_lease(self):
        DEAD_SUPERVISOR_IDS.add(self.id)
        sql = "UPDATE headrace_leases SET expires_at = 0 WHERE id = :id"
        self.client.run_write(lambda tx: tx.execute(sql, id=self.id))

    def finish_jobs(self, ids, exit_reason=ExitReason.RETURNED, wall=0.0):
        jobs = [self.held.pop(id) for id in list(ids) if id in self.held]
        self.attempts += [(job, Outcome(job.id, exit_reason, "null", 1.0, wall)) for job in jobs]

    def run_cycle(self, free_slots, **fields):
        """Run one cycle. `fields` replace those of its `CycleRequest`."""
        return self.apply_reply(
            self.client.run_transaction(
                "admission", lambda tx: self.plan_cycle(tx, free_slots, **fields)
            )
        )

    def run_cycle_in(self, tx, free_slots, **fields):
        """Run one cycle in `tx`, with an empty cache, since a stale one would abort `tx`."""
        self.cache = announcements.create_admission_cache()
        return self.apply_reply(self.plan_cycle(tx, free_slots, **fields))

    def plan_cycle(self, tx, free_slots, **fields):
        defaults = {
            "expected_claim_count": max(free_slots, 1),
            "attempts": self.attempts,
            "started_ids": self.started_ids,
        }
        request = CycleRequest(self.serial + 1, self.metadata, **defaults | fields)
        transaction = AdmissionTransaction(tx, self.id, self.cache)
        reply = transaction.run_operation(
            run_admission_cycle, self.manifest, request, FakeAllocator(free_slots)
        )
        self.notified_others = transaction.wakeups.should_notify
        return reply

    def apply_reply(self, reply):
        if lost_jobs := announcements.fill_placeholders(reply.jobs, self.cache):
            self.client.run_read(announcements.load_placeholders, lost_jobs)
        self.serial, self.attempts, self.started_ids = reply.serial, [], reply.rate_limited_ids
        self.held |= {job.id: job for job in reply.jobs}
        return reply


def start_fake_supervisor(app):
    return FakeSupervisor(app.client, app.registry.build_manifest())
