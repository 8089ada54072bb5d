"""Golden values of the stored formats. Renaming or reordering a stored field fails a test here."""

import msgspec
import pytest
from msgspec import Raw

from headrace import App
from headrace.domain.failure import Failure
from headrace.domain.records import JobSpec, NewJob, NewRun, Partition
from headrace.engine.repositories.global_state import GlobalState
from headrace.engine.repositories.supervisors import SupervisorMetadata
from headrace.messaging.persistence.queues import QueueRecord, Registration
from headrace.messaging.policy.batching import MessageRange, Stage
from headrace.messaging.policy.retention import FlowMeter
from headrace.policy.admission.wait_lists import Level, Tenant, WaitListKey
from headrace.policy.autoscale import Autoscaler
from headrace.policy.limits.cap import ConcurrencyCap
from headrace.policy.limits.claims import Claim, ClaimTotals
from headrace.policy.limits.manifest import AppManifest
from headrace.policy.limits.sliding_window import SlidingWindowCap
from headrace.policy.limits.state import CapacityReservation, Contention, LimitRecord
from headrace.policy.limits.token_bucket import TokenBucketCap
from headrace.policy.limits.usage import Bucket, TokenDeficit
from headrace.policy.resources.history import History
from headrace.serialization.rows import compute_partition_id
from headrace.workflows.policy.budget import Budgets, Spending
from headrace.workflows.policy.journal import (
    CallKind,
    CallStatus,
    Event,
    JournalEntry,
    MachineState,
    Problem,
    RunRecord,
)
from support.connections import connect

PARTITION_JSON = (
    '{"task":"t","queue":"q","priority":3,"groups":["g"],"kind":"run","once":true,'
    '"budgeted":true,"alone":true,"memory":7,"aside":"x"}'
)
PARTITION = Partition(
    task="t",
    queue="q",
    priority=3,
    groups=("g",),
    kind="run",
    at_most_once=True,
    budgeted=True,
    isolated=True,
    memory=7,
    oversized_cost="x",
)
BUDGETS = Budgets(
    max_transitions=1,
    max_for_each_items=2,
    max_state_bytes=3,
    max_cost_units={"cents": 4},
    max_started_workflows=5,
)
SPENDING = Spending(
    transitions=6, for_each_items=7, state_bytes=8, cost={"cents": 9}, started_workflows=10
)
CAP = SlidingWindowCap(meter="jobs", period=60.0, amount=5)

# Each field differs from its default and from its neighbours of the same type.
GOLDEN_VALUES = {
    PARTITION_JSON: PARTITION,
    '{"task":"t","once":true}': Partition(task="t", at_most_once=True),
    '{"task":"t","alone":true}': Partition(task="t", isolated=True),
    '{"spec":{"lane":{"task":"t"},"cost":{"units":2},"max_attempts":3,"timeout":4.0,'
    '"scheduled_for":5.0,"headers":{"a":"b"},"positional":6},"args":"{}","delay":7.0,"run_at":8.0,'
    '"deadline":9.0,"run_id":10,"step":11,"unique_key":"k","unique_for":12.0,'
    '"opening":{"budgets":"[]","tags":{"c":"d"},"initial":"s"}}': NewJob(
        spec=JobSpec(
            partition=Partition("t"),
            cost={"units": 2},
            max_attempts=3,
            timeout=4.0,
            scheduled_for=5.0,
            headers={"a": "b"},
            positional_count=6,
        ),
        args="{}",
        delay=7.0,
        run_at=8.0,
        deadline=9.0,
        run_id=10,
        step=11,
        unique_key="k",
        unique_for=12.0,
        new_run=NewRun(budgets="[]", tags={"c": "d"}, initial_state="s"),
    ),
    '["q","group:g","full","jobs/0>0"]': WaitListKey(
        queue="q", limit="group:g", reason="full", detail="jobs/0>0"
    ),
    '{"overrides":{"rate":[["window","jobs",60.0,5]]},"sources":{"rate":"f"},"paused":true,'
    '"throttled_until":1.0,"windows":{"jobs/60":[[2.0,3.0,4]]},'
    '"keepers":[[5,"q",6,{"units":7},true,8.0]],"deficits":{"k":[1.0,2.0,3.0,[[4.0,5.0]]]},'
    '"contention":{"k":[6.0,7,8]}}': LimitRecord(
        overrides={"rate": (CAP,)},
        sources={"rate": "f"},
        paused=True,
        throttled_until=1.0,
        windows={"jobs/60": [Bucket(first=2.0, last=3.0, amount=4)]},
        reservations=[
            CapacityReservation(
                partition_id=5,
                queue="q",
                priority=6,
                cost={"units": 7},
                rates_only=True,
                start_at=8.0,
            )
        ],
        deficits={"k": TokenDeficit(amount=1.0, updated_at=2.0, full_at=3.0, minima=[(4.0, 5.0)])},
        contention={"k": Contention(expires_at=6.0, max_cost=7, max_units=8)},
    ),
    '["concurrency","jobs",0.0,5]': ConcurrencyCap(meter="jobs", period=0.0, amount=5),
    '["bucket","jobs",60.0,5,6]': TokenBucketCap(meter="jobs", period=60.0, amount=5, burst=6),
    '[["q",1,"r"],"t"]': Tenant(level=Level(queue="q", priority=1, resource="r"), name="t"),
    '{"limits":{"group:g":{"rate":[["window","jobs",60.0,5]]}},"queues":["q"],"tasks":["job:t"],'
    '"keep_finished":1.0,"features":{"runs":true}}': AppManifest(
        limits={"group:g": {"rate": (CAP,)}},
        queues=["q"],
        runnable_keys=["job:t"],
        keep_finished=1.0,
        features={"runs": True},
    ),
    '[{"task":"t"},{"units":1},[2],3.0,true,4.0,{"2":{"units":5}}]': Claim(
        partition=Partition("t"),
        cost={"units": 1},
        ids=[2],
        claimed_at=3.0,
        pending=True,
        recorded_at=4.0,
        excess_charges={2: {"units": 5}},
    ),
    '[{"group:g":{"jobs":2}},{"group:g":{"jobs":1}}]': ClaimTotals(
        running={"group:g": {"jobs": 2}}, pending={"group:g": {"jobs": 1}}
    ),
    '{"host":"h","pid":1,"draining":true,"refused":{"a":"b"},"next_up":["c"],"details":{"d":2}}': (
        SupervisorMetadata(
            host="h",
            pid=1,
            draining=True,
            refusal_reasons={"a": "b"},
            awaiting_capacity=["c"],
            details={"d": 2},
        )
    ),
    '{"rotation":["q"],"stopping":{"1":true},"catalogs":["d"],'
    '"cursors":{"jobs":[2,3]}}': GlobalState(
        queue_rotation=["q"], stopping={1: True}, manifest_digests=["d"], cursors={"jobs": [2, 3]}
    ),
    '{"wall":[1.0],"cpu":[2.0],"peaks":[3],"whole":[4],"at":5.0}': History(
        wall=(1.0,), cpu=(2.0,), peaks=(3,), completed_peaks=(4,), updated_at=5.0
    ),
    '[1,"step","t",2.0,3,4,5,true,false,[[6,7]],8,9.0,10,{"a":1},'
    '{"failure":{"type":"E","message":"m","traceback":"tb","path":"p.E"},"verdict":"timed out",'
    '"job_id":"11","of_run":true},[6,7,8,{"cents":9},10],0]': JournalEntry(
        number=1,
        kind=CallKind.STEP,
        name="t",
        called_at=2.0,
        cause=3,
        ordinal=4,
        size=5,
        collects_errors=True,
        counted=False,
        job_id_ranges=[(6, 7)],
        pending=8,
        ended_at=9.0,
        position=10,
        value=Raw(b'{"a":1}'),
        problem=Problem(
            failure=Failure(type="E", message="m", traceback="tb", path="p.E"),
            status=CallStatus.TIMED_OUT,
            job_id="11",
            of_run=True,
        ),
        spent=SPENDING,
    ),
    '{"id":1,"workflow":"w","budgets":[1,2,3,{"cents":4},5],"spent":[6,7,8,{"cents":9},10],'
    '"created_at":2.0,"parent":3,"standing":["s",{"a":1},true,["e"],[["f",{}]],4.0,false,5],'
    '"calls":6,"position":7,"seen":8,"fresh":{"9":10},"open":11,"timers":{"12":13.0},'
    '"listens":{"14":"l"},"kept":15,"patches":["p"],"refusals":16,"epoch":17,'
    '"parked":{"task":"w"},"asleep":true,"watchers":[18],"stopping":[19],'
    '"excess":{"20":{"cents":21}},"ended":true,"problem":{"failure":{"type":"E","message":"m"}},'
    '"began":22,"cancelled_strays":[23],"resuming":true,'
    '"earlier":[[24,[1,2,3,{"cents":4},5]]]}': RunRecord(
        id=1,
        workflow="w",
        budgets=BUDGETS,
        spent=SPENDING,
        created_at=2.0,
        parent=3,
        machine_state=MachineState(
            current="s",
            data={"a": 1},
            entered=True,
            accepted_events=["e"],
            deferred=[Event(name="f", data={})],
            deadline=4.0,
            action_due=False,
            action_number=5,
        ),
        last_call_number=6,
        position=7,
        seen_position=8,
        unseen_results={9: 10},
        open_call_count=11,
        timers={12: 13.0},
        awaited_signals={14: "l"},
        buffered_signal_count=15,
        patches=["p"],
        consecutive_refusals=16,
        epoch=17,
        suspended_partition=Partition("w"),
        is_delayed=True,
        waiting_joins=[18],
        stopping_job_ids=[19],
        excess_charges={20: {"cents": 21}},
        ended=True,
        problem=Problem(failure=Failure("E", "m")),
        problem_position=22,
        cancelled_detached_ids=[23],
        resuming=True,
        budget_history=[(24, BUDGETS)],
    ),
    '[1,[2],3.0,4.0,5.0,6,7,2,8,true,false,"e",{"a":"b"}]': MessageRange(
        first_id=1,
        sizes=[2],
        sent_at=3.0,
        enqueued_at=4.0,
        due_at=5.0,
        attempts=6,
        max_batch_size=7,
        stage=Stage.DELIVERING,
        holder_id=8,
        isolated=True,
        is_text=False,
        error="e",
        headers={"a": "b"},
    ),
    '{"counts":[1,2,3,4,5],"size":6,"capped":7,"floors":{"0":[8,9],"1":[1,1],"3":[3,3],"4":[4,4]},'
    '"age_floor":10,"sent":11,"acked":12,"expired":13,"errors":14,"last_error":"e",'
    '"flow":{"entered":1.0,"left":2.0,"weight":3.0,"at":4.0},'
    '"scale":{"ceiling":9,"changed_at":1.0,"cut_at":2.0,"needed_at":3.0,"good":4,"bad":5,'
    '"successes":6,"strikes":7.0,"answered":false,"outage":8,"suspect":[9,10]},'
    '"tickets":{"0":[15]},"spec":"s","running":{"16":17},"dead_letter_queue":"d",'
    '"overrides":{"max_retries":1},"sources":{"max_retries":"f"},'
    '"registration":{"type":"worker","script_name":"n","created_at":18.0},"created":true,'
    '"created_at":19.0,"modified_at":20.0,"purge":[21.0,true]}': QueueRecord(
        counts=[1, 2, 3, 4, 5],
        backlog_bytes=6,
        capped_count=7,
        min_positions={
            Stage.WAITING: (8, 9),
            Stage.ISOLATED: (1, 1),
            Stage.LEASED: (3, 3),
            Stage.FAILED: (4, 4),
        },
        min_enqueued_at=10,
        sent=11,
        acked=12,
        expired=13,
        errors=14,
        last_error="e",
        flow=FlowMeter(entered=1.0, left=2.0, weight=3.0, updated_at=4.0),
        autoscaler=Autoscaler(
            ceiling=9,
            changed_at=1.0,
            reduced_at=2.0,
            needed_at=3.0,
            safe_level=4,
            failed_level=5,
            successes=6,
            failure_score=7.0,
            has_succeeded=False,
            outage_count=8,
            last_failed_span=(9, 10),
        ),
        pending_invocations={Stage.WAITING: [15]},
        spec="s",
        running={16: 17},
        dead_letter_queue="d",
        overrides={"max_retries": 1},
        sources={"max_retries": "f"},
        registration=Registration(type="worker", script_name="n", created_at=18.0),
        created=True,
        created_at=19.0,
        modified_at=20.0,
        last_purge=(21.0, True),
    ),
}


@pytest.mark.parametrize(
    ("stored_json", "expected"),
    [pytest.param(*item, id=type(item[1]).__name__) for item in GOLDEN_VALUES.items()],
)
def test_stored_json_decodes_to_the_same_fields(stored_json, expected):
    assert msgspec.json.decode(stored_json, type=type(expected)) == expected


def test_partition_id_is_the_hash_that_format_1_stored():
    assert msgspec.json.encode(PARTITION).decode() == PARTITION_JSON
    assert compute_partition_id(Partition("double", groups=("tenant:acme",))) == 6056097016233496842


@pytest.mark.parametrize(
    ("trigger", "expected_id"),
    [
        ({"every": "2s"}, "933ffe5c9de55ec7f111d831"),
        ({"cron": "0 9 * * MON", "timezone": "Europe/Vilnius"}, "55304209ad11e71cf42088ae"),
    ],
)
def test_schedule_id_is_the_hash_of_format_1_and_the_apps_name(sqlite_url, trigger, expected_id):
    app = App(sqlite_url)

    @app.task
    def tick() -> None: ...

    app.schedule(tick, **trigger)
    app.work(once=True)
    connection = connect(sqlite_url)
    assert connection.execute("SELECT name FROM headrace_schedules").fetchall() == [
        (f"{expected_id} {app.name}",)
    ]
    connection.close()
