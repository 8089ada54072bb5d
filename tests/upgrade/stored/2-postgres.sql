SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.headrace_commit_tokens (
    hour bigint NOT NULL,
    connection_id bigint NOT NULL,
    serial bigint NOT NULL,
    allocated_id bigint
);
CREATE TABLE public.headrace_credits (
    name text NOT NULL COLLATE pg_catalog."C",
    idempotency_key text NOT NULL COLLATE pg_catalog."C",
    amounts text NOT NULL COLLATE pg_catalog."C",
    added_at double precision NOT NULL
);
CREATE TABLE public.headrace_declared_names (
    name text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE public.headrace_enqueue_log (
    id bigint NOT NULL,
    partition_id bigint NOT NULL,
    ready smallint NOT NULL,
    added bigint NOT NULL,
    kind text NOT NULL COLLATE pg_catalog."C",
    queue text NOT NULL COLLATE pg_catalog."C",
    task text NOT NULL COLLATE pg_catalog."C",
    body text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE public.headrace_group_counters (
    name text NOT NULL COLLATE pg_catalog."C",
    unfinished bigint NOT NULL
);
CREATE SEQUENCE public.headrace_ids
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
CREATE TABLE public.headrace_job_counters (
    kind text NOT NULL COLLATE pg_catalog."C",
    queue text NOT NULL COLLATE pg_catalog."C",
    task text NOT NULL COLLATE pg_catalog."C",
    unfinished bigint NOT NULL,
    succeeded bigint NOT NULL,
    failed bigint NOT NULL,
    cancelled bigint NOT NULL
);
CREATE TABLE public.headrace_jobs (
    id bigint NOT NULL,
    state smallint DEFAULT 0 NOT NULL,
    attempts integer DEFAULT 0 NOT NULL,
    retry_base_attempts integer DEFAULT 0 NOT NULL,
    interruptions integer DEFAULT 0 NOT NULL,
    crash_count smallint DEFAULT 0 NOT NULL,
    enqueued_at double precision NOT NULL,
    due_at double precision,
    deadline double precision,
    started_at double precision,
    finished_at double precision,
    failed smallint,
    run_id bigint,
    step bigint,
    kind text NOT NULL COLLATE pg_catalog."C",
    queue text NOT NULL COLLATE pg_catalog."C",
    task text NOT NULL COLLATE pg_catalog."C",
    group_names text NOT NULL COLLATE pg_catalog."C",
    spec text NOT NULL COLLATE pg_catalog."C",
    error text COLLATE pg_catalog."C",
    errors text COLLATE pg_catalog."C",
    result text COLLATE pg_catalog."C",
    args text NOT NULL COLLATE pg_catalog."C",
    throttles bigint DEFAULT 0 NOT NULL,
    throttle_reason text COLLATE pg_catalog."C"
)
WITH (fillfactor='45');
CREATE TABLE public.headrace_journal (
    run_id bigint NOT NULL,
    number bigint NOT NULL,
    result_position bigint,
    body text NOT NULL COLLATE pg_catalog."C"
)
WITH (fillfactor='60');
CREATE TABLE public.headrace_leases (
    id text NOT NULL COLLATE pg_catalog."C",
    expires_at double precision NOT NULL
);
CREATE TABLE public.headrace_limits (
    name text NOT NULL COLLATE pg_catalog."C",
    configured smallint,
    body text NOT NULL COLLATE pg_catalog."C"
)
WITH (fillfactor='70');
CREATE TABLE public.headrace_lost_attempts (
    supervisor_id text NOT NULL COLLATE pg_catalog."C",
    reaped_at double precision NOT NULL,
    body text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE public.headrace_manifests (
    digest text NOT NULL COLLATE pg_catalog."C",
    body text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE public.headrace_message_ranges (
    id bigint NOT NULL,
    due bigint NOT NULL,
    since bigint,
    holder bigint,
    stage smallint NOT NULL,
    queue text NOT NULL COLLATE pg_catalog."C",
    body text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE public.headrace_ordered_jobs (
    job_id bigint NOT NULL,
    limit_key text NOT NULL COLLATE pg_catalog."C",
    joined_at double precision NOT NULL
);
CREATE TABLE public.headrace_partitions (
    id bigint NOT NULL,
    rank bigint NOT NULL,
    virtual_time bigint NOT NULL,
    min_job_id bigint NOT NULL,
    wait_list text NOT NULL COLLATE pg_catalog."C",
    runnable text NOT NULL COLLATE pg_catalog."C",
    body text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE public.headrace_payload_chunks (
    id bigint NOT NULL,
    bodies text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE public.headrace_predecessors (
    key_name text NOT NULL COLLATE pg_catalog."C",
    job_id bigint NOT NULL,
    successor_id bigint,
    due_at double precision NOT NULL
);
CREATE TABLE public.headrace_publishers (
    job_id bigint NOT NULL,
    stream_id bigint NOT NULL,
    progress text COLLATE pg_catalog."C"
);
CREATE TABLE public.headrace_queue_samples (
    queue text NOT NULL COLLATE pg_catalog."C",
    at bigint NOT NULL,
    backlog bigint NOT NULL,
    concurrency bigint NOT NULL,
    errors bigint NOT NULL
);
CREATE TABLE public.headrace_queues (
    name text NOT NULL COLLATE pg_catalog."C",
    needs_maintenance smallint NOT NULL,
    body text NOT NULL COLLATE pg_catalog."C"
)
WITH (fillfactor='20', toast_tuple_target='8160');
CREATE TABLE public.headrace_ready (
    partition_id bigint NOT NULL,
    id bigint NOT NULL,
    size integer NOT NULL,
    cost text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE public.headrace_revoked_sessions (
    id text NOT NULL COLLATE pg_catalog."C",
    expires_at double precision NOT NULL
);
CREATE TABLE public.headrace_runs (
    id bigint NOT NULL,
    parent bigint,
    workflow text NOT NULL COLLATE pg_catalog."C",
    body text NOT NULL COLLATE pg_catalog."C"
)
WITH (fillfactor='45');
CREATE TABLE public.headrace_schedules (
    name text NOT NULL COLLATE pg_catalog."C",
    runnable text NOT NULL COLLATE pg_catalog."C",
    timetable text NOT NULL COLLATE pg_catalog."C",
    next_at double precision NOT NULL,
    last_id bigint
);
CREATE TABLE public.headrace_schema (
    version bigint NOT NULL
);
CREATE TABLE public.headrace_seen_events (
    run_id bigint NOT NULL,
    event_id text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE public.headrace_send_log (
    id bigint NOT NULL,
    due bigint NOT NULL,
    messages bigint NOT NULL,
    size bigint NOT NULL,
    queue text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE public.headrace_shared_values (
    run_id bigint NOT NULL,
    content_key text NOT NULL COLLATE pg_catalog."C",
    body text NOT NULL COLLATE pg_catalog."C",
    first_call_number bigint NOT NULL
);
CREATE TABLE public.headrace_signal_inbox (
    id bigint NOT NULL,
    run_id bigint NOT NULL,
    name text NOT NULL COLLATE pg_catalog."C",
    body text NOT NULL COLLATE pg_catalog."C",
    event_id text COLLATE pg_catalog."C",
    dispatch text DEFAULT ''::text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE public.headrace_signals (
    run_id bigint NOT NULL,
    name text NOT NULL COLLATE pg_catalog."C",
    id bigint NOT NULL,
    body text NOT NULL COLLATE pg_catalog."C",
    dispatch text DEFAULT ''::text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE public.headrace_state (
    id bigint NOT NULL,
    body text NOT NULL COLLATE pg_catalog."C",
    version bigint DEFAULT 0 NOT NULL
);
CREATE TABLE public.headrace_stream_chunks (
    stream_id bigint NOT NULL,
    last_event_id bigint NOT NULL,
    end_offset bigint NOT NULL,
    body text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE public.headrace_streams (
    id bigint NOT NULL,
    last_event_id bigint NOT NULL,
    byte_count bigint NOT NULL
)
WITH (fillfactor='50');
CREATE TABLE public.headrace_supervisors (
    id text NOT NULL COLLATE pg_catalog."C",
    serial bigint NOT NULL,
    manifest_digest text NOT NULL COLLATE pg_catalog."C",
    metadata text NOT NULL COLLATE pg_catalog."C",
    usage text NOT NULL COLLATE pg_catalog."C",
    claims text NOT NULL COLLATE pg_catalog."C",
    permits text DEFAULT '{}'::text NOT NULL COLLATE pg_catalog."C"
)
WITH (fillfactor='20', toast_tuple_target='8160');
CREATE TABLE public.headrace_tags (
    run_id bigint NOT NULL,
    name text NOT NULL COLLATE pg_catalog."C",
    content text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE public.headrace_task_history (
    runnable text NOT NULL COLLATE pg_catalog."C",
    changed_at double precision NOT NULL,
    body text NOT NULL COLLATE pg_catalog."C"
)
WITH (fillfactor='50');
CREATE TABLE public.headrace_unique_keys (
    name text NOT NULL COLLATE pg_catalog."C",
    job_id bigint NOT NULL,
    until double precision NOT NULL
);
CREATE TABLE public.headrace_usage (
    span bigint NOT NULL,
    kind text NOT NULL COLLATE pg_catalog."C",
    at bigint NOT NULL,
    queue text NOT NULL COLLATE pg_catalog."C",
    name text NOT NULL COLLATE pg_catalog."C",
    task text NOT NULL COLLATE pg_catalog."C",
    meter text NOT NULL COLLATE pg_catalog."C",
    invocations bigint NOT NULL,
    failures bigint NOT NULL,
    wall double precision NOT NULL,
    cpu double precision NOT NULL,
    wait double precision NOT NULL,
    amount double precision NOT NULL,
    estimated double precision NOT NULL,
    latest double precision NOT NULL,
    boundary bigint NOT NULL
)
WITH (fillfactor='80');
CREATE TABLE public.headrace_usage_inbox (
    at double precision NOT NULL,
    body text NOT NULL COLLATE pg_catalog."C",
    id bigint NOT NULL
);
ALTER TABLE public.headrace_usage_inbox ALTER COLUMN id ADD GENERATED BY DEFAULT AS IDENTITY (
    SEQUENCE NAME public.headrace_usage_inbox_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE public.headrace_wait_lists (
    list_key text NOT NULL COLLATE pg_catalog."C",
    queue text NOT NULL COLLATE pg_catalog."C",
    name text NOT NULL COLLATE pg_catalog."C",
    reason text NOT NULL COLLATE pg_catalog."C",
    recheck_at double precision,
    base_times text NOT NULL COLLATE pg_catalog."C",
    tenant_offsets text DEFAULT '[]'::text NOT NULL COLLATE pg_catalog."C"
);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5557656529311709902, 1, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5557656529311709902, 2, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5557656529311709902, 3, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5279383242038792317, 1, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 3588354332329332306, 1, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 3588354332329332306, 2, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5955777294526557034, 1, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5279383242038792317, 74, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5279383242038792317, 75, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5279383242038792317, 76, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5473680925737895454, 1, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5473680925737895454, 2, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5557656529311709902, 4, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 1, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 8525774188377703324, 1, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 8525774188377703324, 2, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 1, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 61, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 62, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 63, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 2, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 64, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 3, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 65, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 4, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 66, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 67, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 68, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5557656529311709902, 5, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7408593786269957788, 1, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 69, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 70, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5557656529311709902, 6, 6);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5557656529311709902, 7, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 71, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5557656529311709902, 8, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7408593786269957788, 2, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 72, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5557656529311709902, 9, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 73, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5557656529311709902, 10, 9);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5557656529311709902, 11, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 74, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5557656529311709902, 12, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 75, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5557656529311709902, 13, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 76, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5557656529311709902, 14, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5557656529311709902, 15, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 78, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5557656529311709902, 16, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5557656529311709902, 17, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 5, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 79, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 80, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 81, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 82, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 83, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 84, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 6, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 86, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 87, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 7, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 88, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 89, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 8, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 90, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 9, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 92, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 10, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 11, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 12, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 94, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 13, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 95, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 96, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 14, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 97, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 15, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 99, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 100, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 16, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 17, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 18, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 102, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 19, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 103, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 104, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 20, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 105, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 21, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 107, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 22, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 23, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 24, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 109, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 25, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 111, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 112, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 26, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 113, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 27, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 115, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 28, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 29, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 30, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 117, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 7272364822335273712, 31, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 118, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 1473276792410134355, 119, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5557656529311709902, 18, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5557656529311709902, 19, 85);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5557656529311709902, 20, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5557656529311709902, 21, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5557656529311709902, 22, 0);
INSERT INTO public.headrace_commit_tokens VALUES (499834, 5557656529311709902, 23, 0);
INSERT INTO public.headrace_credits VALUES ('group:account:acme', 'payment', '{"cents":50}', 1799402796.425288);
INSERT INTO public.headrace_declared_names VALUES ('queue:events');
INSERT INTO public.headrace_declared_names VALUES ('15b08a377291');
INSERT INTO public.headrace_declared_names VALUES ('895c3398eaa8');
INSERT INTO public.headrace_declared_names VALUES ('4f19450f931e');
INSERT INTO public.headrace_declared_names VALUES ('group:account:*');
INSERT INTO public.headrace_declared_names VALUES ('7a81ce20210a');
INSERT INTO public.headrace_declared_names VALUES ('queue:default');
INSERT INTO public.headrace_declared_names VALUES ('fc3054ed231d');
INSERT INTO public.headrace_declared_names VALUES ('group:tenant:*');
INSERT INTO public.headrace_declared_names VALUES ('group:thread:*');
INSERT INTO public.headrace_declared_names VALUES ('8768de1e1380');
INSERT INTO public.headrace_declared_names VALUES ('eee8554cc52a');
INSERT INTO public.headrace_enqueue_log VALUES (84, 6559454840538560080, 1, 1, 'job', 'default', 'index', '{"task":"index","code":{"app":"project","declarations":["4f19450f931e"]}}');
INSERT INTO public.headrace_enqueue_log VALUES (85, 6304808345014329102, 1, 1, 'job', 'default', 'double', '{"task":"double","groups":["tenant:acme"],"code":{"app":"project","declarations":["8768de1e1380"]}}');
INSERT INTO public.headrace_enqueue_log VALUES (86, 6304808345014329102, 0, 1, 'job', 'default', 'double', '{"task":"double","groups":["tenant:acme"],"code":{"app":"project","declarations":["8768de1e1380"]}}');
INSERT INTO public.headrace_group_counters VALUES ('account:acme', 2);
INSERT INTO public.headrace_group_counters VALUES ('thread:a', 2);
INSERT INTO public.headrace_group_counters VALUES ('tenant:slow', 2);
INSERT INTO public.headrace_group_counters VALUES ('tenant:paused', 1);
INSERT INTO public.headrace_job_counters VALUES ('job', 'default', 'speak', 2, 0, 0, 0);
INSERT INTO public.headrace_job_counters VALUES ('job', 'default', 'index', 1, 0, 0, 0);
INSERT INTO public.headrace_job_counters VALUES ('run', 'default', 'parent', 1, 0, 0, 0);
INSERT INTO public.headrace_job_counters VALUES ('run', 'default', 'order', 1, 0, 0, 0);
INSERT INTO public.headrace_job_counters VALUES ('run', 'default', 'child', 1, 0, 0, 0);
INSERT INTO public.headrace_job_counters VALUES ('job', 'default', 'double', 3, 4, 1, 1);
INSERT INTO public.headrace_job_counters VALUES ('batch', 'events', 'consume', 1, 0, 0, 0);
INSERT INTO public.headrace_job_counters VALUES ('job', 'default', 'tick', 0, 6, 0, 0);
INSERT INTO public.headrace_jobs VALUES (2, 0, 0, 0, 0, 0, 1799402796.428651, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'job', 'default', 'speak', '["account:acme","thread:a"]', '{"lane":{"task":"speak","groups":["account:acme","thread:a"],"code":{"app":"project","declarations":["7a81ce20210a"]}},"cost":{"units":1,"cents":10}}', NULL, NULL, NULL, '{"thread":"a","word":"second"}', 0, NULL);
INSERT INTO public.headrace_jobs VALUES (14, 0, 0, 0, 0, 0, 1799402799.111564, NULL, NULL, NULL, NULL, NULL, 11, NULL, 'run', 'default', 'child', '[]', '{"lane":{"task":"child","kind":"run","code":{"app":"project","declarations":["fc3054ed231d"]}},"cost":{},"max_attempts":1073741824,"is_joinable":true}', NULL, NULL, NULL, '{}', 0, NULL);
INSERT INTO public.headrace_jobs VALUES (3, 0, 0, 0, 0, 0, 1799402796.952212, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'job', 'default', 'index', '[]', '{"lane":{"task":"index","code":{"app":"project","declarations":["4f19450f931e"]}},"cost":{"units":1}}', NULL, NULL, NULL, '{"revision":1}', 0, NULL);
INSERT INTO public.headrace_jobs VALUES (4, 1, 1, 0, 0, 0, 1799402798.004886, NULL, NULL, 1799402798.011225, 1799402798.012317, NULL, NULL, NULL, 'job', 'default', 'tick', '[]', '{"lane":{"task":"tick","code":{"app":"project","declarations":["895c3398eaa8"]}},"cost":{"units":1},"scheduled_for":1799402798.0}', NULL, NULL, 'null', '{}', 0, NULL);
INSERT INTO public.headrace_jobs VALUES (1, 0, 0, 0, 1, 0, 1799402796.428651, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'job', 'default', 'speak', '["account:acme","thread:a"]', '{"lane":{"task":"speak","groups":["account:acme","thread:a"],"code":{"app":"project","declarations":["7a81ce20210a"]},"turn_keys":["group:thread:a"]},"cost":{"units":1,"cents":10}}', NULL, NULL, NULL, '{"thread":"a","word":"first"}', 0, NULL);
INSERT INTO public.headrace_jobs VALUES (5, 1, 1, 0, 0, 0, 1799402799.045987, NULL, NULL, 1799402799.053237, 1799402799.054417, NULL, NULL, NULL, 'job', 'default', 'double', '["tenant:acme"]', '{"lane":{"task":"double","groups":["tenant:acme"],"code":{"app":"project","declarations":["8768de1e1380"]}},"cost":{"units":1}}', NULL, NULL, '2', '{"n":1}', 0, NULL);
INSERT INTO public.headrace_jobs VALUES (7, 0, 0, 0, 0, 0, 1799402799.063435, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'job', 'default', 'double', '["tenant:slow"]', '{"lane":{"task":"double","groups":["tenant:slow"],"code":{"app":"project","declarations":["8768de1e1380"]}},"cost":{"units":1}}', NULL, NULL, NULL, '{"n":3,"tenant":"slow"}', 0, NULL);
INSERT INTO public.headrace_jobs VALUES (8, 0, 0, 0, 0, 0, 1799402799.063435, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'job', 'default', 'double', '["tenant:slow"]', '{"lane":{"task":"double","groups":["tenant:slow"],"code":{"app":"project","declarations":["8768de1e1380"]}},"cost":{"units":1}}', NULL, NULL, NULL, '{"n":4,"tenant":"slow"}', 0, NULL);
INSERT INTO public.headrace_jobs VALUES (6, 2, 1, 0, 0, 0, 1799402799.058155, NULL, NULL, 1799402799.067469, 1799402799.08312, 1, NULL, NULL, 'job', 'default', 'double', '["tenant:broken"]', '{"lane":{"task":"double","groups":["tenant:broken"],"code":{"app":"project","declarations":["8768de1e1380"]}},"cost":{"units":1}}', 'Fail: not yet', ',{"type":"Fail","message":"not yet","traceback":"Traceback (most recent call last):\n  File \"tasks_600b132a.py\", line 20, in double\n    raise Fail(\"not yet\")\nheadrace.domain.errors.Fail: not yet\n","path":"headrace.domain.errors.Fail","code":null,"budget":null,"budget_run_id":null,"quota":null,"shortfall":null}', NULL, '{"n":2,"tenant":"broken"}', 0, NULL);
INSERT INTO public.headrace_jobs VALUES (33, 1, 1, 0, 0, 0, 1799402799.120139, NULL, NULL, 1799402799.12705, 1799402799.135614, NULL, 11, 2, 'job', 'default', 'double', '["tenant:acme"]', '{"lane":{"task":"double","groups":["tenant:acme"],"budgeted":true,"code":{"app":"project","declarations":["8768de1e1380"]}},"cost":{"units":1}}', NULL, NULL, '202', '{"n":101}', 0, NULL);
INSERT INTO public.headrace_jobs VALUES (34, 1, 1, 0, 0, 0, 1799402799.120139, NULL, NULL, 1799402799.127258, 1799402799.135614, NULL, 11, 2, 'job', 'default', 'double', '["tenant:acme"]', '{"lane":{"task":"double","groups":["tenant:acme"],"budgeted":true,"code":{"app":"project","declarations":["8768de1e1380"]}},"cost":{"units":1}}', NULL, NULL, '204', '{"n":102}', 0, NULL);
INSERT INTO public.headrace_jobs VALUES (9, 0, 0, 0, 0, 0, 1799402799.08512, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'job', 'default', 'double', '["tenant:paused"]', '{"lane":{"task":"double","groups":["tenant:paused"],"code":{"app":"project","declarations":["8768de1e1380"]}},"cost":{"units":1}}', NULL, NULL, NULL, '{"n":5,"tenant":"paused"}', 0, NULL);
INSERT INTO public.headrace_jobs VALUES (10, 3, 0, 0, 0, 0, 1799402799.086374, NULL, NULL, NULL, 1799402799.088754, NULL, NULL, NULL, 'job', 'default', 'double', '["tenant:acme"]', '{"lane":{"task":"double","groups":["tenant:acme"],"code":{"app":"project","declarations":["8768de1e1380"]}},"cost":{"units":1}}', NULL, NULL, NULL, '{"n":6}', 0, NULL);
INSERT INTO public.headrace_jobs VALUES (11, 0, 0, 0, 0, 0, 1799402799.094964, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'run', 'default', 'parent', '[]', '{"lane":{"task":"parent","kind":"run","code":{"app":"project","declarations":["15b08a377291"]}},"cost":{},"max_attempts":1073741824}', NULL, NULL, NULL, '{}', 0, NULL);
INSERT INTO public.headrace_jobs VALUES (13, 0, 0, 0, 0, 0, 1799402799.107497, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'run', 'default', 'order', '[]', '{"lane":{"task":"order","kind":"run","code":{"app":"project","declarations":["eee8554cc52a"]}},"cost":{},"max_attempts":1073741824}', NULL, NULL, NULL, '{}', 0, NULL);
INSERT INTO public.headrace_jobs VALUES (84, 0, 0, 0, 0, 0, 1799402808.156166, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'job', 'default', 'index', '[]', '{"lane":{"task":"index","code":{"app":"project","declarations":["4f19450f931e"]}},"cost":{"units":1}}', NULL, NULL, NULL, '{"revision":2}', 0, NULL);
INSERT INTO public.headrace_jobs VALUES (85, 0, 0, 0, 0, 0, 1799402808.168271, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'job', 'default', 'double', '["tenant:acme"]', '{"lane":{"task":"double","groups":["tenant:acme"],"code":{"app":"project","declarations":["8768de1e1380"]}},"cost":{"units":1}}', NULL, NULL, NULL, '{"n":7}', 0, NULL);
INSERT INTO public.headrace_jobs VALUES (86, 0, 0, 0, 0, 0, 1799402808.169276, 1799402810.169276, NULL, NULL, NULL, NULL, NULL, NULL, 'job', 'default', 'double', '["tenant:acme"]', '{"lane":{"task":"double","groups":["tenant:acme"],"code":{"app":"project","declarations":["8768de1e1380"]}},"cost":{"units":1}}', NULL, NULL, NULL, '{"n":8}', 0, NULL);
INSERT INTO public.headrace_jobs VALUES (56, 0, 0, 0, 0, 0, 1799402799.128519, NULL, NULL, NULL, NULL, NULL, NULL, NULL, 'batch', 'events', 'consume', '[]', '{"lane":{"task":"consume","queue":"events","kind":"batch"},"cost":{"units":1}}', NULL, NULL, NULL, 'null', 0, NULL);
INSERT INTO public.headrace_jobs VALUES (35, 1, 1, 0, 0, 0, 1799402799.120139, NULL, NULL, 1799402799.127312, 1799402799.135614, NULL, 14, 1, 'job', 'default', 'double', '["tenant:acme"]', '{"lane":{"task":"double","groups":["tenant:acme"],"budgeted":true,"code":{"app":"project","declarations":["8768de1e1380"]}},"cost":{"units":1}}', NULL, NULL, '200', '{"n":100}', 0, NULL);
INSERT INTO public.headrace_jobs VALUES (79, 1, 1, 0, 0, 0, 1799402800.007873, NULL, NULL, 1799402800.009968, 1799402800.010954, NULL, NULL, NULL, 'job', 'default', 'tick', '[]', '{"lane":{"task":"tick","code":{"app":"project","declarations":["895c3398eaa8"]}},"cost":{"units":1},"scheduled_for":1799402800.0}', NULL, NULL, 'null', '{}', 0, NULL);
INSERT INTO public.headrace_jobs VALUES (80, 1, 1, 0, 0, 0, 1799402802.003702, NULL, NULL, 1799402802.006241, 1799402802.007543, NULL, NULL, NULL, 'job', 'default', 'tick', '[]', '{"lane":{"task":"tick","code":{"app":"project","declarations":["895c3398eaa8"]}},"cost":{"units":1},"scheduled_for":1799402802.0}', NULL, NULL, 'null', '{}', 0, NULL);
INSERT INTO public.headrace_jobs VALUES (81, 1, 1, 0, 0, 0, 1799402804.007157, NULL, NULL, 1799402804.011361, 1799402804.012234, NULL, NULL, NULL, 'job', 'default', 'tick', '[]', '{"lane":{"task":"tick","code":{"app":"project","declarations":["895c3398eaa8"]}},"cost":{"units":1},"scheduled_for":1799402804.0}', NULL, NULL, 'null', '{}', 0, NULL);
INSERT INTO public.headrace_jobs VALUES (82, 1, 1, 0, 0, 0, 1799402806.002922, NULL, NULL, 1799402806.008034, 1799402806.010238, NULL, NULL, NULL, 'job', 'default', 'tick', '[]', '{"lane":{"task":"tick","code":{"app":"project","declarations":["895c3398eaa8"]}},"cost":{"units":1},"scheduled_for":1799402806.0}', NULL, NULL, 'null', '{}', 0, NULL);
INSERT INTO public.headrace_jobs VALUES (83, 1, 1, 0, 0, 0, 1799402808.015462, NULL, NULL, 1799402808.031217, 1799402808.032166, NULL, NULL, NULL, 'job', 'default', 'tick', '[]', '{"lane":{"task":"tick","code":{"app":"project","declarations":["895c3398eaa8"]}},"cost":{"units":1},"scheduled_for":1799402808.0}', NULL, NULL, 'null', '{}', 0, NULL);
INSERT INTO public.headrace_journal VALUES (11, 0, 0, '[0,"input","",1799402799.094964,null,0,0,false,false,[],0,1799402799.094964,0,{},null,null,0,null,"",null,0,0,false,"","",{}]');
INSERT INTO public.headrace_journal VALUES (13, 0, 0, '[0,"input","",1799402799.107497,null,0,0,false,false,[],0,1799402799.107497,0,{"total":30},null,null,0,null,"",null,0,0,false,"","",{}]');
INSERT INTO public.headrace_journal VALUES (14, 0, 0, '[0,"input","",1799402799.111564,null,0,0,false,false,[],0,1799402799.111564,0,{"n":100},null,null,0,null,"",null,0,0,false,"","",{}]');
INSERT INTO public.headrace_journal VALUES (11, 1, 1, '[1,"start","child",1799402799.111564,0,0,0,false,true,[[14,14]],0,1799402799.111564,1,"14",null,[1,0,2,{},1],0,["53e867345489",{"n":"fc9dc8118f99c0de"},""],"",null,0,0,false,"","",{}]');
INSERT INTO public.headrace_journal VALUES (13, 1, NULL, '[1,"deferred","ship",1799402799.116721,0,0,0,false,false,[],0,1799402799.116721,null,{"state":"pending"},null,null,0,null,"",null,0,0,false,"","",{}]');
INSERT INTO public.headrace_journal VALUES (11, 2, 2, '[2,"for_each","double",1799402799.120139,1,0,2,false,true,[[33,34]],0,1799402799.135614,2,[[202,null],[204,null]],null,[2,2,8,{"units":3},1],0,["53e867345489",{},"6cf4b1a87264bc13d529564c0c90dfad"],"",null,0,0,false,"","",{"units":2}]');
INSERT INTO public.headrace_journal VALUES (14, 1, 1, '[1,"step","double",1799402799.120139,0,0,0,false,true,[[35,35]],0,1799402799.123636,1,200,null,[1,0,12,{"units":1},0],0,["babb2791ed2f",{"n":"fc9dc8118f99c0de"},""],"",null,0,0,false,"","",{"units":1}]');
INSERT INTO public.headrace_journal VALUES (14, 2, -1, '[2,"wait_for","more",1799402799.135614,1,0,0,false,true,[],0,null,null,null,null,null,0,null,"",null,0,0,false,"","",{}]');
INSERT INTO public.headrace_journal VALUES (11, 3, -1, '[3,"wait_for","late",1799402799.150495,2,0,0,false,true,[],0,null,null,null,null,null,0,null,"",null,0,0,false,"","",{}]');
INSERT INTO public.headrace_leases VALUES ('15fcb50f86bdfba0', 1799402809.882267);
INSERT INTO public.headrace_limits VALUES ('group:account:acme', 1, '{"deficits":{"jobs/86400 1000 1000":[1.9751325917464717,1799402799.027864,1799402969.6793199,[[1799402799.027864,0.0]]]},"plan":"pro","spend":{"cents/month":[1801440000,10,0]},"credit":{"cents":50}}');
INSERT INTO public.headrace_limits VALUES ('group:tenant:paused', 1, '{"paused":true}');
INSERT INTO public.headrace_limits VALUES ('group:tenant:broken', NULL, '{"windows":{"jobs/86400":[[1799402799.08312,1799402799.08312,1]]}}');
INSERT INTO public.headrace_limits VALUES ('group:tenant:slow', NULL, '{"windows":{"jobs/86400":[[1799402799.098416,1799402799.098416,1]]},"keepers":[[8242181097687323698,"default",0,{"units":1},false,0.0]]}');
INSERT INTO public.headrace_limits VALUES ('group:tenant:acme', 1, '{"overrides":{"concurrency_limit":[["concurrency","jobs",0.0,7]]},"windows":{"jobs/86400":[[1799402799.054417,1799402799.135614,4]]}}');
INSERT INTO public.headrace_lost_attempts VALUES ('cf7638dfb2cc1b87', 1799402799.014165, '[[1,1799402796.872391,{"task":"speak","groups":["account:acme","thread:a"],"code":{"app":"project","declarations":["7a81ce20210a"]},"turn_keys":["group:thread:a"]},null,{"units":1,"cents":10}]]');
INSERT INTO public.headrace_manifests VALUES ('680fb9d5fe0fa1d89ca96e13', '{"limits":{"group:account:*":{"quota":[["quota","cents",0,100,"month","2001-01-01T00:00:00+00:00"]],"rate":[["bucket","jobs",86400.0,1000,1000]]},"group:tenant:*":{"concurrency_limit":[["concurrency","jobs",0,1]],"rate":[["window","jobs",86400.0,1000]]},"group:thread:*":{"max_backlog":10,"ordered":true},"queue:default":{},"queue:events":{}},"queues":["default","events"],"tasks":["batch:consume","job:child.hold_limits","job:double","job:index","job:parent.hold_limits","job:speak","job:tick","run:child","run:order","run:parent"],"keep_finished":864000000.0,"features":{"messages":{"events":{"max_batch_size":1,"max_retries":0,"spec":"{\"lane\":{\"task\":\"consume\",\"queue\":\"events\",\"kind\":\"batch\"},\"cost\":{\"units\":1}}"}},"runs":true,"schedules":{"933ffe5c9de55ec7f111d831 project":"{\"timetable\":{\"type\":\"Every\",\"milliseconds\":2000},\"job\":{\"spec\":{\"lane\":{\"task\":\"tick\",\"code\":{\"app\":\"project\",\"declarations\":[\"895c3398eaa8\"]}},\"cost\":{\"units\":1}},\"args\":\"{}\",\"delay\":null,\"run_at\":null,\"deadline\":null,\"run_id\":null,\"step\":null,\"unique_key\":null,\"unique_for\":null,\"opening\":null,\"shared_args_size\":0,\"replacement\":null},\"overlaps\":false}"}},"app_name":"project","code":{"batch:consume":{},"job:child.hold_limits":{},"job:double":{"declaration":"8768de1e1380","version":"d08318c71ae9"},"job:index":{"declaration":"4f19450f931e","version":"78f842ca7562"},"job:parent.hold_limits":{},"job:speak":{"declaration":"7a81ce20210a","version":"eabc524ba03e"},"job:tick":{"declaration":"895c3398eaa8","version":"573d1bd2c5d0"},"run:child":{"declaration":"fc3054ed231d","version":"babb2791ed2f"},"run:order":{"declaration":"eee8554cc52a","version":"04f8d1390f10"},"run:parent":{"declaration":"15b08a377291","version":"53e867345489"}},"meters":["cents"],"plans":{"pro":{"quota":[["quota","cents",0,1000,"month","2001-01-01T00:00:00+00:00"]]}}}');
INSERT INTO public.headrace_message_ranges VALUES (3201, 1799402799128519, 1799402799119293, 56, 2, 'events', '[3201,[6],1799402799.119293,1799402799.119293,1799402799.128519,0,0,2,56,false,false,null,null,null]');
INSERT INTO public.headrace_message_ranges VALUES (3200, 1799402799142807, NULL, NULL, 4, 'events', '[3200,[8],1799402799.119293,1799402799.119293,1799402799.142807,1,0,4,null,false,false,"ValueError: not yet",null,null]');
INSERT INTO public.headrace_message_ranges VALUES (8700, 1799402808171357, 1799402808171357, NULL, 0, 'events', '[8700,[7],1799402808.171357,1799402808.171357,1799402808.171357,0,0,0,null,false,false,null,null,null]');
INSERT INTO public.headrace_message_ranges VALUES (8800, 1799402810178193, 1799402810178193, NULL, 0, 'events', '[8800,[9],1799402808.178193,1799402810.178193,1799402810.178193,0,0,0,null,false,false,null,null,null]');
INSERT INTO public.headrace_ordered_jobs VALUES (2, 'group:thread:a', 1799402796.428651);
INSERT INTO public.headrace_ordered_jobs VALUES (1, 'group:thread:a', 0);
INSERT INTO public.headrace_partitions VALUES (1380425121773900309, 0, 524288, 1, '["default","group:thread:a","ordered","",{},[]]', 'job:speak', '{"task":"speak","groups":["account:acme","thread:a"],"code":{"app":"project","declarations":["7a81ce20210a"]}}');
INSERT INTO public.headrace_partitions VALUES (8242181097687323698, 0, 262144, 8, '["default","group:tenant:slow","full","jobs/0>0",{},[]]', 'job:double', '{"task":"double","groups":["tenant:slow"],"code":{"app":"project","declarations":["8768de1e1380"]}}');
INSERT INTO public.headrace_partitions VALUES (5310481730729609250, 0, 262144, 9, '["default","group:tenant:paused","paused","",{},[]]', 'job:double', '{"task":"double","groups":["tenant:paused"],"code":{"app":"project","declarations":["8768de1e1380"]}}');
INSERT INTO public.headrace_payload_chunks VALUES (32, '"poison"
"held"');
INSERT INTO public.headrace_payload_chunks VALUES (87, '"fresh"');
INSERT INTO public.headrace_payload_chunks VALUES (88, '"delayed"');
INSERT INTO public.headrace_predecessors VALUES ('job	index	index', 3, 84, 1799402808.156166);
INSERT INTO public.headrace_publishers VALUES (1, 1, '{"done":1,"total":2}');
INSERT INTO public.headrace_queue_samples VALUES ('events', 1799402790, 1, 2, 1);
INSERT INTO public.headrace_queue_samples VALUES ('events', 1799402800, 1, 1, 0);
INSERT INTO public.headrace_queues VALUES ('events', 1, '{"counts":[0,0,1,0,1],"size":6,"floors":{"0":[1799402799119293,3200],"2":[1799402799128519,3200],"4":[1799402799142807,3200]},"age_floor":1799402799119293,"sent":2,"errors":1,"last_error":"ValueError: not yet","flow":{"entered":1.9995237917489623,"left":1.0,"weight":0.014286247531130059,"at":1799402799.142807},"scale":{"ceiling":4,"changed_at":0.0,"cut_at":0.0,"needed_at":0.0,"good":0,"bad":0,"successes":0,"strikes":1.0,"answered":true,"outage":0,"suspect":[3200,3200]},"spec":"{\"lane\":{\"task\":\"consume\",\"queue\":\"events\",\"kind\":\"batch\"},\"cost\":{\"units\":1}}","running":{"56":2},"created_at":1799402799.128519,"modified_at":1799402799.128519,"sampled":[1799402800,1,1],"peak":1}');
INSERT INTO public.headrace_ready VALUES (1380425121773900309, 2, 30, '{"units":1,"cents":10}');
INSERT INTO public.headrace_ready VALUES (8242181097687323698, 8, 23, '{"units":1}');
INSERT INTO public.headrace_ready VALUES (5310481730729609250, 9, 25, '{"units":1}');
INSERT INTO public.headrace_ready VALUES (6304808345014329102, 85, 7, '{"units":1}');
INSERT INTO public.headrace_revoked_sessions VALUES ('signed-out', 1799402868.184656);
INSERT INTO public.headrace_runs VALUES (14, 11, 'child', '{"id":14,"workflow":"child","budgets":[10000,10000,16777216,10,1000],"spent":[2,0,12,{"units":1},0],"created_at":1799402799.111564,"parent":11,"calls":2,"position":1,"seen":1,"open":1,"listens":{"2":"more"},"parked":{"task":"child","kind":"run","code":{"app":"project","declarations":["fc3054ed231d"]}}}');
INSERT INTO public.headrace_runs VALUES (13, NULL, 'order', '{"id":13,"workflow":"order","budgets":[10000,10000,16777216,null,1000],"spent":[0,0,25,{},0],"created_at":1799402799.107497,"standing":["pending",{"total":30},true,["pay"],[["ship",{}]],null,false,0],"calls":1,"seen":0,"epoch":1,"parked":{"task":"order","kind":"run","code":{"app":"project","declarations":["eee8554cc52a"]}}}');
INSERT INTO public.headrace_runs VALUES (11, NULL, 'parent', '{"id":11,"workflow":"parent","budgets":[10000,10000,16777216,10,1000],"spent":[3,2,8,{"units":3},1],"created_at":1799402799.094964,"calls":3,"position":2,"seen":2,"open":1,"listens":{"3":"late"},"kept":1,"parked":{"task":"parent","kind":"run","code":{"app":"project","declarations":["15b08a377291"]}},"progress":[2,2]}');
INSERT INTO public.headrace_schedules VALUES ('933ffe5c9de55ec7f111d831 project', 'job:tick', 'every 2s', 1799402810, 83);
INSERT INTO public.headrace_schema VALUES (1);
INSERT INTO public.headrace_schema VALUES (2);
INSERT INTO public.headrace_seen_events VALUES (11, 'once');
INSERT INTO public.headrace_send_log VALUES (8700, 1799402808171357, 1, 7, 'events');
INSERT INTO public.headrace_send_log VALUES (8800, 1799402810178193, 1, 9, 'events');
INSERT INTO public.headrace_shared_values VALUES (11, '6cf4b1a87264bc13d529564c0c90dfad', '6add5043c512a963 eea58ca56bcdf048', 0);
INSERT INTO public.headrace_signal_inbox VALUES (89, 11, 'lent', '3', NULL, '');
INSERT INTO public.headrace_signals VALUES (11, 'early', 12, '2', '');
INSERT INTO public.headrace_state VALUES (1, '{"rotation":["events","default"],"stopping":{"3":false},"catalogs":["680fb9d5fe0fa1d89ca96e13"],"cursors":{"jobs":[0,1799402796.523419],"limits":["",1799402796.523419],"usage":[1799402806.635441,1799402796.523419]},"app_retentions":{"project":864000000.0},"quota_scopes":["group:account:*"],"backlog_scopes":["group:thread:*"],"has_ordered_groups":true,"predecessor_counts":{"index":1}}', 6242389388856074813);
INSERT INTO public.headrace_stream_chunks VALUES (1, 1, 22, '[["data",1,1,"first"]]');
INSERT INTO public.headrace_stream_chunks VALUES (1, 2, 61, '[["progress",1,1,{"done":1,"total":2}]]');
INSERT INTO public.headrace_stream_chunks VALUES (1, 3, 81, '[["reset",1,1,null]]');
INSERT INTO public.headrace_stream_chunks VALUES (1, 4, 103, '[["data",1,1,"first"]]');
INSERT INTO public.headrace_stream_chunks VALUES (1, 5, 142, '[["progress",1,1,{"done":1,"total":2}]]');
INSERT INTO public.headrace_streams VALUES (1, 5, 142);
INSERT INTO public.headrace_supervisors VALUES ('15fcb50f86bdfba0', 28, '680fb9d5fe0fa1d89ca96e13', '{"host":"host","pid":21204,"details":{"workers":[{"pid":21225,"state":"busy","jobs":4,"memory":52428800}],"min_workers":1,"max_workers":1,"reason":"its size is fixed","memory":{"source":"host","limit":25282600960,"used":1795162112,"reserved":0},"pool_memory":122683392}}', '[{"queue:default":{"jobs":3,"units":3,"cents":10},"group:account:acme":{"jobs":1,"units":1,"cents":10},"group:thread:a":{"jobs":1,"units":1,"cents":10},"group:tenant:slow":{"jobs":1,"units":1},"queue:events":{"jobs":1,"units":1}},{},{},{},null]', '[[{"task":"index","code":{"app":"project","declarations":["4f19450f931e"]}},{"units":1},[3],1799402797.805379,false,null,{},[],false,{}],[{"task":"speak","groups":["account:acme","thread:a"],"code":{"app":"project","declarations":["7a81ce20210a"]},"turn_keys":["group:thread:a"]},{"units":1,"cents":10},[1],1799402799.014165,false,1799402799.027864,{},[],false,{"1":{"cents":7}}],[{"task":"double","groups":["tenant:slow"],"code":{"app":"project","declarations":["8768de1e1380"]}},{"units":1},[7],1799402799.071189,false,1799402799.098416,{},[],false,{}],[{"task":"consume","queue":"events","kind":"batch"},{"units":1},[56],1799402799.128519,false,null,{},[],false,{}]]', '{}');
INSERT INTO public.headrace_tags VALUES (11, 'customer', 'acme');
INSERT INTO public.headrace_task_history VALUES ('job:double', 1799402799.444256, '{"wall":[0.00022610000087297522,0.0007830100003047846,0.00017368000044371001,0.00005065000004833564,0.001018619999740622],"cpu":[0.00022637000000000004,0.0007825900000000005,0.00012247999999999946,0.00008653000000000133,0.00003089999999999864],"peaks":[314026,0,82431,82431,82431],"whole":[314026,0,82431,82431,82431],"at":1799402799.1301363}');
INSERT INTO public.headrace_task_history VALUES ('run:parent', 1799402799.444256, '{"wall":[0.0028059100004611537,0.0011735199987015221,0.00019753000015043654],"cpu":[0.0004350900000000008,0.00011615999999999883,0.0000886399999999992],"peaks":[182727,191863,0],"whole":[182727,191863,0],"at":1799402799.1451576}');
INSERT INTO public.headrace_task_history VALUES ('run:order', 1799402799.444256, '{"wall":[0.0010756900010164827,0.0016265699996438343],"cpu":[0.00003912000000000013,0.00006567000000000031],"peaks":[54662,0],"whole":[54662,0],"at":1799402799.1301293}');
INSERT INTO public.headrace_task_history VALUES ('run:child', 1799402799.444256, '{"wall":[0.0010524099998292513],"cpu":[0.00005117999999999963],"peaks":[54662],"whole":[54662],"at":1799402799.119431}');
INSERT INTO public.headrace_task_history VALUES ('batch:consume', 1799402799.444256, '{"wall":[0.0005053200002294034],"cpu":[0.0005085899999999997],"peaks":[0],"whole":[0],"at":1799402799.136353}');
INSERT INTO public.headrace_task_history VALUES ('job:tick', 1799402806.455327, '{"wall":[0.00019642000006570015,0.00011096999878645875,0.00011017999895557296,0.00010480000128154643,0.00011502000052132644],"cpu":[0.00021133000000000002,0.0001375100000000004,0.00011589000000000044,0.0001119700000000029,0.00012266999999999834],"peaks":[106496,38188,27480,20521,12212],"whole":[106496,38188,27480,20521,12212],"at":1799402806.0098588}');
INSERT INTO public.headrace_unique_keys VALUES ('job	double	kept', 5, 2663402799.045987);
INSERT INTO public.headrace_unique_keys VALUES ('run	order	order', 13, 0);
INSERT INTO public.headrace_unique_keys VALUES ('job	index	index', 84, 0);
INSERT INTO public.headrace_usage VALUES (1, 'task', 1799402798, 'default', 'tick', 'tick', 'units', 1, 0, 0.00019642000006570015, 0.00021133000000000002, 0.006339550018310547, 1, 1, 1799402798.012317, 0);
INSERT INTO public.headrace_usage VALUES (1, 'task', 1799402799, 'default', 'speak', 'speak', 'units', 1, 0, 0, 0, 0, 1, 1, 1799402799.142807, 0);
INSERT INTO public.headrace_usage VALUES (1, 'task', 1799402799, 'default', 'double', 'double', 'units', 5, 1, 0.0022520600014104275, 0.00124887, 0.03776812553405762, 5, 5, 1799402799.142807, 0);
INSERT INTO public.headrace_usage VALUES (1, 'group', 1799402799, 'default', 'thread:a', 'speak', 'units', 1, 0, 0, 0, 0, 1, 1, 1799402799.142807, 0);
INSERT INTO public.headrace_usage VALUES (1, 'group', 1799402799, 'default', 'thread:a', 'speak', 'cents', 0, 0, 0, 0, 0, 10, 3, 1799402799.142807, 0);
INSERT INTO public.headrace_usage VALUES (1, 'group', 1799402799, 'default', 'account:acme', 'speak', 'units', 1, 0, 0, 0, 0, 1, 1, 1799402799.142807, 0);
INSERT INTO public.headrace_usage VALUES (1, 'task', 1799402799, 'events', 'consume', 'consume', 'units', 1, 1, 0.0005053200002294034, 0.0005085899999999997, 0.0065805912017822266, 1, 1, 1799402799.142807, 0);
INSERT INTO public.headrace_usage VALUES (1, 'group', 1799402799, 'default', 'tenant:broken', 'double', 'units', 1, 1, 0.0007830100003047846, 0.0007825900000000005, 0.009313821792602539, 1, 1, 1799402799.142807, 0);
INSERT INTO public.headrace_usage VALUES (1, 'group', 1799402799, 'default', 'tenant:acme', 'double', 'units', 4, 0, 0.0014690500011056429, 0.00046627999999999947, 0.028454303741455078, 4, 4, 1799402799.142807, 0);
INSERT INTO public.headrace_usage VALUES (1, 'group', 1799402799, 'default', 'account:acme', 'speak', 'cents', 0, 0, 0, 0, 0, 10, 3, 1799402799.142807, 0);
INSERT INTO public.headrace_usage VALUES (1, 'task', 1799402799, 'default', 'speak', 'speak', 'cents', 0, 0, 0, 0, 0, 10, 3, 1799402799.142807, 0);
INSERT INTO public.headrace_usage VALUES (1, 'task', 1799402800, 'default', 'tick', 'tick', 'units', 1, 0, 0.00011096999878645875, 0.0001375100000000004, 0.0020952224731445312, 1, 1, 1799402800.010954, 0);
INSERT INTO public.headrace_usage VALUES (1, 'sample', 1799402801, 'default', 'double', 'double', '', 1, 0, 0, 0, 0, 3, 0, 1799402801.551364, 0);
INSERT INTO public.headrace_usage VALUES (1, 'sample', 1799402801, 'default', 'speak', 'speak', '', 1, 0, 0, 0, 0, 2, 0, 1799402801.551364, 0);
INSERT INTO public.headrace_usage VALUES (1, 'sample', 1799402801, 'default', 'index', 'index', '', 1, 0, 0, 0, 0, 1, 0, 1799402801.551364, 0);
INSERT INTO public.headrace_usage VALUES (1, 'task', 1799402802, 'default', 'tick', 'tick', 'units', 1, 0, 0.00011017999895557296, 0.00011589000000000044, 0.0025396347045898438, 1, 1, 1799402802.007543, 0);
INSERT INTO public.headrace_usage VALUES (1, 'task', 1799402804, 'default', 'tick', 'tick', 'units', 1, 0, 0.00010480000128154643, 0.0001119700000000029, 0.004204750061035156, 1, 1, 1799402804.012234, 0);
INSERT INTO public.headrace_usage VALUES (1, 'task', 1799402806, 'default', 'tick', 'tick', 'units', 1, 0, 0.00011502000052132644, 0.00012266999999999834, 0.005112648010253906, 1, 1, 1799402806.010238, 0);
INSERT INTO public.headrace_usage VALUES (1, 'sample', 1799402806, 'default', 'double', 'double', '', 1, 0, 0, 0, 0, 3, 0, 1799402806.635441, 0);
INSERT INTO public.headrace_usage VALUES (1, 'sample', 1799402806, 'default', 'speak', 'speak', '', 1, 0, 0, 0, 0, 2, 0, 1799402806.635441, 0);
INSERT INTO public.headrace_usage VALUES (1, 'sample', 1799402806, 'default', 'index', 'index', '', 1, 0, 0, 0, 0, 1, 0, 1799402806.635441, 0);
INSERT INTO public.headrace_usage_inbox VALUES (1799402808.032166, '[["default","tick",[],1,0,0.00011038999946322292,0.00011893999999999794,{"units":1},0.015755891799926758,{"units":1},{},false]]', 11);
INSERT INTO public.headrace_wait_lists VALUES ('["default","group:thread:a","ordered","",{},[]]', 'default', 'group:thread:a', 'ordered', NULL, '{"0":262144}', '[]');
INSERT INTO public.headrace_wait_lists VALUES ('["default","group:tenant:slow","full","jobs/0>0",{},[]]', 'default', 'group:tenant:slow', 'full', NULL, '{"0":0}', '[]');
INSERT INTO public.headrace_wait_lists VALUES ('["default","group:tenant:paused","paused","",{},[]]', 'default', 'group:tenant:paused', 'paused', NULL, '{"0":0}', '[]');
SELECT pg_catalog.setval('public.headrace_ids', 89, true);
SELECT pg_catalog.setval('public.headrace_usage_inbox_id_seq', 11, true);
ALTER TABLE ONLY public.headrace_commit_tokens
    ADD CONSTRAINT headrace_commit_tokens_pkey PRIMARY KEY (hour, connection_id, serial);
ALTER TABLE ONLY public.headrace_credits
    ADD CONSTRAINT headrace_credits_pkey PRIMARY KEY (name, idempotency_key);
ALTER TABLE ONLY public.headrace_declared_names
    ADD CONSTRAINT headrace_declared_names_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.headrace_enqueue_log
    ADD CONSTRAINT headrace_enqueue_log_pkey PRIMARY KEY (id, partition_id);
ALTER TABLE ONLY public.headrace_group_counters
    ADD CONSTRAINT headrace_group_counters_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.headrace_job_counters
    ADD CONSTRAINT headrace_job_counters_pkey PRIMARY KEY (kind, queue, task);
ALTER TABLE ONLY public.headrace_jobs
    ADD CONSTRAINT headrace_jobs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.headrace_journal
    ADD CONSTRAINT headrace_journal_pkey PRIMARY KEY (run_id, number);
ALTER TABLE ONLY public.headrace_leases
    ADD CONSTRAINT headrace_leases_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.headrace_limits
    ADD CONSTRAINT headrace_limits_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.headrace_lost_attempts
    ADD CONSTRAINT headrace_lost_attempts_pkey PRIMARY KEY (supervisor_id);
ALTER TABLE ONLY public.headrace_manifests
    ADD CONSTRAINT headrace_manifests_pkey PRIMARY KEY (digest);
ALTER TABLE ONLY public.headrace_message_ranges
    ADD CONSTRAINT headrace_message_ranges_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.headrace_ordered_jobs
    ADD CONSTRAINT headrace_ordered_jobs_pkey PRIMARY KEY (job_id, limit_key);
ALTER TABLE ONLY public.headrace_partitions
    ADD CONSTRAINT headrace_partitions_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.headrace_payload_chunks
    ADD CONSTRAINT headrace_payload_chunks_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.headrace_predecessors
    ADD CONSTRAINT headrace_predecessors_pkey PRIMARY KEY (key_name, job_id);
ALTER TABLE ONLY public.headrace_publishers
    ADD CONSTRAINT headrace_publishers_pkey PRIMARY KEY (job_id);
ALTER TABLE ONLY public.headrace_queue_samples
    ADD CONSTRAINT headrace_queue_samples_pkey PRIMARY KEY (queue, at);
ALTER TABLE ONLY public.headrace_queues
    ADD CONSTRAINT headrace_queues_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.headrace_ready
    ADD CONSTRAINT headrace_ready_pkey PRIMARY KEY (partition_id, id);
ALTER TABLE ONLY public.headrace_revoked_sessions
    ADD CONSTRAINT headrace_revoked_sessions_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.headrace_runs
    ADD CONSTRAINT headrace_runs_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.headrace_schedules
    ADD CONSTRAINT headrace_schedules_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.headrace_schema
    ADD CONSTRAINT headrace_schema_pkey PRIMARY KEY (version);
ALTER TABLE ONLY public.headrace_seen_events
    ADD CONSTRAINT headrace_seen_events_pkey PRIMARY KEY (run_id, event_id);
ALTER TABLE ONLY public.headrace_send_log
    ADD CONSTRAINT headrace_send_log_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.headrace_shared_values
    ADD CONSTRAINT headrace_shared_values_pkey PRIMARY KEY (run_id, content_key);
ALTER TABLE ONLY public.headrace_signal_inbox
    ADD CONSTRAINT headrace_signal_inbox_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.headrace_signals
    ADD CONSTRAINT headrace_signals_pkey PRIMARY KEY (run_id, name, id);
ALTER TABLE ONLY public.headrace_state
    ADD CONSTRAINT headrace_state_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.headrace_stream_chunks
    ADD CONSTRAINT headrace_stream_chunks_pkey PRIMARY KEY (stream_id, last_event_id);
ALTER TABLE ONLY public.headrace_streams
    ADD CONSTRAINT headrace_streams_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.headrace_supervisors
    ADD CONSTRAINT headrace_supervisors_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.headrace_tags
    ADD CONSTRAINT headrace_tags_pkey PRIMARY KEY (run_id, name);
ALTER TABLE ONLY public.headrace_task_history
    ADD CONSTRAINT headrace_task_history_pkey PRIMARY KEY (runnable);
ALTER TABLE ONLY public.headrace_unique_keys
    ADD CONSTRAINT headrace_unique_keys_pkey PRIMARY KEY (name);
ALTER TABLE ONLY public.headrace_usage_inbox
    ADD CONSTRAINT headrace_usage_inbox_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.headrace_usage
    ADD CONSTRAINT headrace_usage_pkey PRIMARY KEY (span, kind, at, queue, name, task, meter);
ALTER TABLE ONLY public.headrace_wait_lists
    ADD CONSTRAINT headrace_wait_lists_pkey PRIMARY KEY (list_key);
CREATE INDEX headrace_jobs_deadline ON public.headrace_jobs USING btree (deadline) WHERE (deadline IS NOT NULL);
CREATE INDEX headrace_jobs_due ON public.headrace_jobs USING btree (due_at, id) WHERE (due_at IS NOT NULL);
CREATE INDEX headrace_jobs_failed ON public.headrace_jobs USING btree (id) WHERE (failed IS NOT NULL);
CREATE INDEX headrace_jobs_run ON public.headrace_jobs USING btree (run_id, id) WHERE (run_id IS NOT NULL);
CREATE INDEX headrace_limits_configured ON public.headrace_limits USING btree (name) WHERE (configured IS NOT NULL);
CREATE INDEX headrace_lost_attempts_by_age ON public.headrace_lost_attempts USING btree (reaped_at);
CREATE INDEX headrace_message_ranges_age ON public.headrace_message_ranges USING btree (queue, since) WHERE (since IS NOT NULL);
CREATE INDEX headrace_message_ranges_due ON public.headrace_message_ranges USING btree (queue, stage, due, id);
CREATE INDEX headrace_message_ranges_holder ON public.headrace_message_ranges USING btree (holder) WHERE (holder IS NOT NULL);
CREATE INDEX headrace_ordered_jobs_by_position ON public.headrace_ordered_jobs USING btree (limit_key, joined_at, job_id);
CREATE INDEX headrace_partitions_order ON public.headrace_partitions USING btree (wait_list, rank, virtual_time, id);
CREATE INDEX headrace_predecessors_by_job ON public.headrace_predecessors USING btree (job_id);
CREATE INDEX headrace_predecessors_by_successor ON public.headrace_predecessors USING btree (successor_id);
CREATE INDEX headrace_ready_sample ON public.headrace_ready USING btree (partition_id) WHERE (((((((((id / 32) % (1000003)::bigint) * 618036) % (1000003)::bigint) * ((id / 32) % (1000003)::bigint)) % (1000003)::bigint) + id) % (32)::bigint) = 0);
CREATE INDEX headrace_runs_workflow ON public.headrace_runs USING btree (workflow, id);
CREATE INDEX headrace_schedules_next ON public.headrace_schedules USING btree (next_at);
CREATE INDEX headrace_signal_inbox_run ON public.headrace_signal_inbox USING btree (run_id);
CREATE INDEX headrace_tags_content ON public.headrace_tags USING btree (name, content, run_id);
CREATE INDEX headrace_unique_keys_job ON public.headrace_unique_keys USING btree (job_id);
CREATE INDEX headrace_usage_by_name ON public.headrace_usage USING btree (name, span, kind, at);
CREATE INDEX headrace_wait_lists_name ON public.headrace_wait_lists USING btree (name);
CREATE INDEX headrace_wait_lists_reason ON public.headrace_wait_lists USING btree (reason);
CREATE INDEX headrace_wait_lists_recheck ON public.headrace_wait_lists USING btree (recheck_at) WHERE (recheck_at IS NOT NULL);
