BEGIN TRANSACTION;
CREATE TABLE headrace_commit_tokens (
    hour integer, connection_id integer, serial integer,
    allocated_id integer,  
    PRIMARY KEY (hour, connection_id, serial)
);
CREATE TABLE headrace_credits (
    name text,
    idempotency_key text,
    amounts text NOT NULL,
    added_at double precision NOT NULL,
    PRIMARY KEY (name, idempotency_key)
) WITHOUT ROWID;
INSERT INTO "headrace_credits" VALUES('group:account:acme','payment','{"cents":50}',1799402783.9482715);
CREATE TABLE headrace_declared_names (name text PRIMARY KEY) WITHOUT ROWID;
INSERT INTO "headrace_declared_names" VALUES('15b08a377291');
INSERT INTO "headrace_declared_names" VALUES('4f19450f931e');
INSERT INTO "headrace_declared_names" VALUES('7a81ce20210a');
INSERT INTO "headrace_declared_names" VALUES('8768de1e1380');
INSERT INTO "headrace_declared_names" VALUES('895c3398eaa8');
INSERT INTO "headrace_declared_names" VALUES('eee8554cc52a');
INSERT INTO "headrace_declared_names" VALUES('fc3054ed231d');
INSERT INTO "headrace_declared_names" VALUES('group:account:*');
INSERT INTO "headrace_declared_names" VALUES('group:tenant:*');
INSERT INTO "headrace_declared_names" VALUES('group:thread:*');
INSERT INTO "headrace_declared_names" VALUES('queue:default');
INSERT INTO "headrace_declared_names" VALUES('queue:events');
CREATE TABLE "headrace_enqueue_log" (
    id integer,
    partition_id integer,
    ready smallint NOT NULL,
    added integer NOT NULL,
    kind text NOT NULL,
    queue text NOT NULL,
    task text NOT NULL,
    body text NOT NULL,
    PRIMARY KEY (id, partition_id)
) WITHOUT ROWID;
INSERT INTO "headrace_enqueue_log" VALUES(26,6559454840538560080,1,1,'job','default','index','{"task":"index","code":{"app":"project","declarations":["4f19450f931e"]}}');
INSERT INTO "headrace_enqueue_log" VALUES(27,6304808345014329102,1,1,'job','default','double','{"task":"double","groups":["tenant:acme"],"code":{"app":"project","declarations":["8768de1e1380"]}}');
INSERT INTO "headrace_enqueue_log" VALUES(28,6304808345014329102,0,1,'job','default','double','{"task":"double","groups":["tenant:acme"],"code":{"app":"project","declarations":["8768de1e1380"]}}');
CREATE TABLE headrace_group_counters (
    name text PRIMARY KEY, unfinished integer NOT NULL
) WITHOUT ROWID;
INSERT INTO "headrace_group_counters" VALUES('account:acme',2);
INSERT INTO "headrace_group_counters" VALUES('tenant:paused',1);
INSERT INTO "headrace_group_counters" VALUES('tenant:slow',2);
INSERT INTO "headrace_group_counters" VALUES('thread:a',2);
CREATE TABLE headrace_ids (last integer NOT NULL);
INSERT INTO "headrace_ids" VALUES(31);
CREATE TABLE "headrace_job_counters" (
    kind text, queue text, task text,
    unfinished integer NOT NULL, succeeded integer NOT NULL,
    failed integer NOT NULL, cancelled integer NOT NULL,
    PRIMARY KEY (kind, queue, task)
) WITHOUT ROWID;
INSERT INTO "headrace_job_counters" VALUES('batch','events','consume',1,0,0,0);
INSERT INTO "headrace_job_counters" VALUES('job','default','double',3,4,1,1);
INSERT INTO "headrace_job_counters" VALUES('job','default','index',1,0,0,0);
INSERT INTO "headrace_job_counters" VALUES('job','default','speak',2,0,0,0);
INSERT INTO "headrace_job_counters" VALUES('job','default','tick',0,6,0,0);
INSERT INTO "headrace_job_counters" VALUES('run','default','child',1,0,0,0);
INSERT INTO "headrace_job_counters" VALUES('run','default','order',1,0,0,0);
INSERT INTO "headrace_job_counters" VALUES('run','default','parent',1,0,0,0);
CREATE TABLE headrace_jobs (
    id integer PRIMARY KEY,
    state smallint NOT NULL DEFAULT 0,
    attempts int NOT NULL DEFAULT 0,
    retry_base_attempts int NOT NULL DEFAULT 0,
    interruptions int NOT NULL DEFAULT 0,
    crash_count smallint NOT NULL DEFAULT 0,
    enqueued_at double precision NOT NULL,
    due_at double precision,
    deadline double precision,
    started_at double precision,
    finished_at double precision,
    failed smallint,
    run_id integer,
    step integer,
    kind text NOT NULL,
    queue text NOT NULL,
    task text NOT NULL,
    group_names text NOT NULL,
    spec text NOT NULL,
    error text,
    errors text,
    result text,
    args text NOT NULL
, throttles integer NOT NULL DEFAULT 0, throttle_reason text);
INSERT INTO "headrace_jobs" VALUES(1,0,0,0,1,0,1799402783.9501162,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'job','default','speak','["account:acme","thread:a"]','{"lane":{"task":"speak","groups":["account:acme","thread:a"],"code":{"app":"project","declarations":["7a81ce20210a"]},"turn_keys":["group:thread:a"]},"cost":{"units":1,"cents":10}}',NULL,NULL,NULL,'{"thread":"a","word":"first"}',0,NULL);
INSERT INTO "headrace_jobs" VALUES(2,0,0,0,0,0,1799402783.9501162,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'job','default','speak','["account:acme","thread:a"]','{"lane":{"task":"speak","groups":["account:acme","thread:a"],"code":{"app":"project","declarations":["7a81ce20210a"]}},"cost":{"units":1,"cents":10}}',NULL,NULL,NULL,'{"thread":"a","word":"second"}',0,NULL);
INSERT INTO "headrace_jobs" VALUES(3,0,0,0,0,0,1799402784.9634736,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'job','default','index','[]','{"lane":{"task":"index","code":{"app":"project","declarations":["4f19450f931e"]}},"cost":{"units":1}}',NULL,NULL,NULL,'{"revision":1}',0,NULL);
INSERT INTO "headrace_jobs" VALUES(4,1,1,0,0,0,1799402786.0094283,NULL,NULL,1799402786.3551209,1799402786.3600457,NULL,NULL,NULL,'job','default','tick','[]','{"lane":{"task":"tick","code":{"app":"project","declarations":["895c3398eaa8"]}},"cost":{"units":1},"scheduled_for":1799402786.0}',NULL,NULL,'null','{}',0,NULL);
INSERT INTO "headrace_jobs" VALUES(5,1,1,0,0,0,1799402786.3700488,NULL,NULL,1799402786.3763821,1799402786.377002,NULL,NULL,NULL,'job','default','double','["tenant:acme"]','{"lane":{"task":"double","groups":["tenant:acme"],"code":{"app":"project","declarations":["8768de1e1380"]}},"cost":{"units":1}}',NULL,NULL,'2','{"n":1}',0,NULL);
INSERT INTO "headrace_jobs" VALUES(6,2,1,0,0,0,1799402786.379895,NULL,NULL,1799402786.3896883,1799402786.4811089,1,NULL,NULL,'job','default','double','["tenant:broken"]','{"lane":{"task":"double","groups":["tenant:broken"],"code":{"app":"project","declarations":["8768de1e1380"]}},"cost":{"units":1}}','Fail: not yet',',{"type":"Fail","message":"not yet","traceback":"Traceback (most recent call last):\n  File \"tasks_a7961a55.py\", line 20, in double\n    raise Fail(\"not yet\")\nheadrace.domain.errors.Fail: not yet\n","path":"headrace.domain.errors.Fail","code":null,"budget":null,"budget_run_id":null,"quota":null,"shortfall":null}',NULL,'{"n":2,"tenant":"broken"}',0,NULL);
INSERT INTO "headrace_jobs" VALUES(7,0,0,0,0,0,1799402786.3899684,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'job','default','double','["tenant:slow"]','{"lane":{"task":"double","groups":["tenant:slow"],"code":{"app":"project","declarations":["8768de1e1380"]}},"cost":{"units":1}}',NULL,NULL,NULL,'{"n":3,"tenant":"slow"}',0,NULL);
INSERT INTO "headrace_jobs" VALUES(8,0,0,0,0,0,1799402786.3899684,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'job','default','double','["tenant:slow"]','{"lane":{"task":"double","groups":["tenant:slow"],"code":{"app":"project","declarations":["8768de1e1380"]}},"cost":{"units":1}}',NULL,NULL,NULL,'{"n":4,"tenant":"slow"}',0,NULL);
INSERT INTO "headrace_jobs" VALUES(9,0,0,0,0,0,1799402786.4156065,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'job','default','double','["tenant:paused"]','{"lane":{"task":"double","groups":["tenant:paused"],"code":{"app":"project","declarations":["8768de1e1380"]}},"cost":{"units":1}}',NULL,NULL,NULL,'{"n":5,"tenant":"paused"}',0,NULL);
INSERT INTO "headrace_jobs" VALUES(10,3,0,0,0,0,1799402786.4213898,NULL,NULL,NULL,1799402786.4232972,NULL,NULL,NULL,'job','default','double','["tenant:acme"]','{"lane":{"task":"double","groups":["tenant:acme"],"code":{"app":"project","declarations":["8768de1e1380"]}},"cost":{"units":1}}',NULL,NULL,NULL,'{"n":6}',0,NULL);
INSERT INTO "headrace_jobs" VALUES(11,0,0,0,0,0,1799402786.4394872,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'run','default','parent','[]','{"lane":{"task":"parent","kind":"run","code":{"app":"project","declarations":["15b08a377291"]}},"cost":{},"max_attempts":1073741824}',NULL,NULL,NULL,'{}',0,NULL);
INSERT INTO "headrace_jobs" VALUES(13,0,0,0,0,0,1799402786.4634099,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'run','default','order','[]','{"lane":{"task":"order","kind":"run","code":{"app":"project","declarations":["eee8554cc52a"]}},"cost":{},"max_attempts":1073741824}',NULL,NULL,NULL,'{}',0,NULL);
INSERT INTO "headrace_jobs" VALUES(16,0,0,0,0,0,1799402786.4811089,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'batch','events','consume','[]','{"lane":{"task":"consume","queue":"events","kind":"batch"},"cost":{"units":1}}',NULL,NULL,NULL,'null',0,NULL);
INSERT INTO "headrace_jobs" VALUES(17,0,0,0,0,0,1799402786.514133,NULL,NULL,NULL,NULL,NULL,11,NULL,'run','default','child','[]','{"lane":{"task":"child","kind":"run","code":{"app":"project","declarations":["fc3054ed231d"]}},"cost":{},"max_attempts":1073741824,"is_joinable":true}',NULL,NULL,NULL,'{}',0,NULL);
INSERT INTO "headrace_jobs" VALUES(18,1,1,0,0,0,1799402786.5342705,NULL,NULL,1799402786.5394659,1799402786.5481162,NULL,11,2,'job','default','double','["tenant:acme"]','{"lane":{"task":"double","groups":["tenant:acme"],"budgeted":true,"code":{"app":"project","declarations":["8768de1e1380"]}},"cost":{"units":1}}',NULL,NULL,'202','{"n":101}',0,NULL);
INSERT INTO "headrace_jobs" VALUES(19,1,1,0,0,0,1799402786.5342705,NULL,NULL,1799402786.5396071,1799402786.5481162,NULL,11,2,'job','default','double','["tenant:acme"]','{"lane":{"task":"double","groups":["tenant:acme"],"budgeted":true,"code":{"app":"project","declarations":["8768de1e1380"]}},"cost":{"units":1}}',NULL,NULL,'204','{"n":102}',0,NULL);
INSERT INTO "headrace_jobs" VALUES(20,1,1,0,0,0,1799402786.5342705,NULL,NULL,1799402786.5396431,1799402786.5481162,NULL,17,1,'job','default','double','["tenant:acme"]','{"lane":{"task":"double","groups":["tenant:acme"],"budgeted":true,"code":{"app":"project","declarations":["8768de1e1380"]}},"cost":{"units":1}}',NULL,NULL,'200','{"n":100}',0,NULL);
INSERT INTO "headrace_jobs" VALUES(21,1,1,0,0,0,1799402788.006155,NULL,NULL,1799402788.018574,1799402788.0193224,NULL,NULL,NULL,'job','default','tick','[]','{"lane":{"task":"tick","code":{"app":"project","declarations":["895c3398eaa8"]}},"cost":{"units":1},"scheduled_for":1799402788.0}',NULL,NULL,'null','{}',0,NULL);
INSERT INTO "headrace_jobs" VALUES(22,1,1,0,0,0,1799402790.0041187,NULL,NULL,1799402790.008122,1799402790.0087514,NULL,NULL,NULL,'job','default','tick','[]','{"lane":{"task":"tick","code":{"app":"project","declarations":["895c3398eaa8"]}},"cost":{"units":1},"scheduled_for":1799402790.0}',NULL,NULL,'null','{}',0,NULL);
INSERT INTO "headrace_jobs" VALUES(23,1,1,0,0,0,1799402792.0046272,NULL,NULL,1799402792.0061879,1799402792.006768,NULL,NULL,NULL,'job','default','tick','[]','{"lane":{"task":"tick","code":{"app":"project","declarations":["895c3398eaa8"]}},"cost":{"units":1},"scheduled_for":1799402792.0}',NULL,NULL,'null','{}',0,NULL);
INSERT INTO "headrace_jobs" VALUES(24,1,1,0,0,0,1799402794.0033531,NULL,NULL,1799402794.007251,1799402794.0078559,NULL,NULL,NULL,'job','default','tick','[]','{"lane":{"task":"tick","code":{"app":"project","declarations":["895c3398eaa8"]}},"cost":{"units":1},"scheduled_for":1799402794.0}',NULL,NULL,'null','{}',0,NULL);
INSERT INTO "headrace_jobs" VALUES(25,1,1,0,0,0,1799402796.0051491,NULL,NULL,1799402796.0070469,1799402796.0075982,NULL,NULL,NULL,'job','default','tick','[]','{"lane":{"task":"tick","code":{"app":"project","declarations":["895c3398eaa8"]}},"cost":{"units":1},"scheduled_for":1799402796.0}',NULL,NULL,'null','{}',0,NULL);
INSERT INTO "headrace_jobs" VALUES(26,0,0,0,0,0,1799402796.036135,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'job','default','index','[]','{"lane":{"task":"index","code":{"app":"project","declarations":["4f19450f931e"]}},"cost":{"units":1}}',NULL,NULL,NULL,'{"revision":2}',0,NULL);
INSERT INTO "headrace_jobs" VALUES(27,0,0,0,0,0,1799402796.0392227,NULL,NULL,NULL,NULL,NULL,NULL,NULL,'job','default','double','["tenant:acme"]','{"lane":{"task":"double","groups":["tenant:acme"],"code":{"app":"project","declarations":["8768de1e1380"]}},"cost":{"units":1}}',NULL,NULL,NULL,'{"n":7}',0,NULL);
INSERT INTO "headrace_jobs" VALUES(28,0,0,0,0,0,1799402796.0401235,1799402798.0401235,NULL,NULL,NULL,NULL,NULL,NULL,'job','default','double','["tenant:acme"]','{"lane":{"task":"double","groups":["tenant:acme"],"code":{"app":"project","declarations":["8768de1e1380"]}},"cost":{"units":1}}',NULL,NULL,NULL,'{"n":8}',0,NULL);
CREATE TABLE headrace_journal (
    run_id integer,
    number integer,
    result_position integer,
    body text NOT NULL,
    PRIMARY KEY (run_id, number)
);
INSERT INTO "headrace_journal" VALUES(11,0,0,'[0,"input","",1799402786.4394872,null,0,0,false,false,[],0,1799402786.4394872,0,{},null,null,0,null,"",null,0,0,false,"","",{}]');
INSERT INTO "headrace_journal" VALUES(13,0,0,'[0,"input","",1799402786.46341,null,0,0,false,false,[],0,1799402786.46341,0,{"total":30},null,null,0,null,"",null,0,0,false,"","",{}]');
INSERT INTO "headrace_journal" VALUES(13,1,NULL,'[1,"deferred","ship",1799402786.468534,0,0,0,false,false,[],0,1799402786.468534,null,{"state":"pending"},null,null,0,null,"",null,0,0,false,"","",{}]');
INSERT INTO "headrace_journal" VALUES(17,0,0,'[0,"input","",1799402786.514133,null,0,0,false,false,[],0,1799402786.514133,0,{"n":100},null,null,0,null,"",null,0,0,false,"","",{}]');
INSERT INTO "headrace_journal" VALUES(11,1,1,'[1,"start","child",1799402786.514133,0,0,0,false,true,[[17,17]],0,1799402786.514133,1,"17",null,[1,0,2,{},1],0,["a43eb8fd8d40",{"n":"fc9dc8118f99c0de"},""],"",null,0,0,false,"","",{}]');
INSERT INTO "headrace_journal" VALUES(11,2,2,'[2,"for_each","double",1799402786.5342705,1,0,2,false,true,[[18,19]],0,1799402786.5481162,2,[[202,null],[204,null]],null,[2,2,8,{"units":3},1],0,["a43eb8fd8d40",{},"6cf4b1a87264bc13d529564c0c90dfad"],"",null,0,0,false,"","",{"units":2}]');
INSERT INTO "headrace_journal" VALUES(17,1,1,'[1,"step","double",1799402786.5342705,0,0,0,false,true,[[20,20]],0,1799402786.5386107,1,200,null,[1,0,12,{"units":1},0],0,["1e82746c9203",{"n":"fc9dc8118f99c0de"},""],"",null,0,0,false,"","",{"units":1}]');
INSERT INTO "headrace_journal" VALUES(17,2,-1,'[2,"wait_for","more",1799402786.5481162,1,0,0,false,true,[],0,null,null,null,null,null,0,null,"",null,0,0,false,"","",{}]');
INSERT INTO "headrace_journal" VALUES(11,3,-1,'[3,"wait_for","late",1799402786.5602875,2,0,0,false,true,[],0,null,null,null,null,null,0,null,"",null,0,0,false,"","",{}]');
CREATE TABLE headrace_leases (id text PRIMARY KEY, expires_at double precision NOT NULL);
INSERT INTO "headrace_leases" VALUES('f32056ecd9b63cad',1799402787.5027833);
CREATE TABLE headrace_limits (
    name text PRIMARY KEY,
    configured smallint,
    body text NOT NULL
)  WITHOUT ROWID;
INSERT INTO "headrace_limits" VALUES('group:account:acme',1,'{"deficits":{"jobs/86400 1000 1000":[1.9830609532418073,1799402786.3600457,1799402957.696512,[[1799402786.3600457,0.0]]]},"plan":"pro","spend":{"cents/month":[1801440000,10,0]},"credit":{"cents":50}}');
INSERT INTO "headrace_limits" VALUES('group:tenant:acme',1,'{"overrides":{"concurrency_limit":[["concurrency","jobs",0.0,7]]},"windows":{"jobs/86400":[[1799402786.377002,1799402786.5481162,4]]}}');
INSERT INTO "headrace_limits" VALUES('group:tenant:broken',NULL,'{"windows":{"jobs/86400":[[1799402786.481109,1799402786.481109,1]]}}');
INSERT INTO "headrace_limits" VALUES('group:tenant:paused',1,'{"paused":true}');
INSERT INTO "headrace_limits" VALUES('group:tenant:slow',NULL,'{"windows":{"jobs/86400":[[1799402786.5241418,1799402786.5241418,1]]},"keepers":[[8242181097687323698,"default",0,{"units":1},false,0.0]]}');
CREATE TABLE headrace_lost_attempts (
    supervisor_id text PRIMARY KEY,
    reaped_at double precision NOT NULL,
    body text NOT NULL
);
INSERT INTO "headrace_lost_attempts" VALUES('c5c7db3a03e1c355',1799402785.5380266,'[[1,1799402784.8768287,{"task":"speak","groups":["account:acme","thread:a"],"code":{"app":"project","declarations":["7a81ce20210a"]},"turn_keys":["group:thread:a"]},null,{"units":1,"cents":10}]]');
CREATE TABLE "headrace_manifests" (digest text PRIMARY KEY, body text NOT NULL);
INSERT INTO "headrace_manifests" VALUES('f18195b2a65bd2b904b39d9e','{"limits":{"group:account:*":{"quota":[["quota","cents",0,100,"month","2001-01-01T00:00:00+00:00"]],"rate":[["bucket","jobs",86400.0,1000,1000]]},"group:tenant:*":{"concurrency_limit":[["concurrency","jobs",0,1]],"rate":[["window","jobs",86400.0,1000]]},"group:thread:*":{"max_backlog":10,"ordered":true},"queue:default":{},"queue:events":{}},"queues":["default","events"],"tasks":["batch:consume","job:child.hold_limits","job:double","job:index","job:parent.hold_limits","job:speak","job:tick","run:child","run:order","run:parent"],"keep_finished":864000000.0,"features":{"messages":{"events":{"max_batch_size":1,"max_retries":0,"spec":"{\"lane\":{\"task\":\"consume\",\"queue\":\"events\",\"kind\":\"batch\"},\"cost\":{\"units\":1}}"}},"runs":true,"schedules":{"933ffe5c9de55ec7f111d831 project":"{\"timetable\":{\"type\":\"Every\",\"milliseconds\":2000},\"job\":{\"spec\":{\"lane\":{\"task\":\"tick\",\"code\":{\"app\":\"project\",\"declarations\":[\"895c3398eaa8\"]}},\"cost\":{\"units\":1}},\"args\":\"{}\",\"delay\":null,\"run_at\":null,\"deadline\":null,\"run_id\":null,\"step\":null,\"unique_key\":null,\"unique_for\":null,\"opening\":null,\"shared_args_size\":0,\"replacement\":null},\"overlaps\":false}"}},"app_name":"project","code":{"batch:consume":{},"job:child.hold_limits":{},"job:double":{"declaration":"8768de1e1380","version":"b67a9287f68b"},"job:index":{"declaration":"4f19450f931e","version":"ec19fdf07857"},"job:parent.hold_limits":{},"job:speak":{"declaration":"7a81ce20210a","version":"e7377e45962e"},"job:tick":{"declaration":"895c3398eaa8","version":"903e1538d7d3"},"run:child":{"declaration":"fc3054ed231d","version":"1e82746c9203"},"run:order":{"declaration":"eee8554cc52a","version":"04f8d1390f10"},"run:parent":{"declaration":"15b08a377291","version":"a43eb8fd8d40"}},"meters":["cents"],"plans":{"pro":{"quota":[["quota","cents",0,1000,"month","2001-01-01T00:00:00+00:00"]]}}}');
CREATE TABLE "headrace_message_ranges" (
    id integer PRIMARY KEY,
    due integer NOT NULL,
    since integer,
    holder integer,
    stage smallint NOT NULL,
    queue text NOT NULL,
    body text NOT NULL
);
INSERT INTO "headrace_message_ranges" VALUES(1400,1799402786507535,NULL,NULL,4,'events','[1400,[8],1799402786.4752798,1799402786.4752798,1799402786.5075355,1,0,4,null,false,false,"ValueError: not yet",null,null]');
INSERT INTO "headrace_message_ranges" VALUES(1401,1799402786481109,1799402786475279,16,2,'events','[1401,[6],1799402786.4752798,1799402786.4752798,1799402786.481109,0,0,2,16,false,false,null,null,null]');
INSERT INTO "headrace_message_ranges" VALUES(2900,1799402796040849,1799402796040849,NULL,0,'events','[2900,[7],1799402796.0408492,1799402796.0408492,1799402796.0408492,0,0,0,null,false,false,null,null,null]');
INSERT INTO "headrace_message_ranges" VALUES(3000,1799402798043254,1799402798043254,NULL,0,'events','[3000,[9],1799402796.0432546,1799402798.0432546,1799402798.0432546,0,0,0,null,false,false,null,null,null]');
CREATE TABLE headrace_ordered_jobs (
    job_id integer, limit_key text,
    joined_at double precision NOT NULL,  
    PRIMARY KEY (job_id, limit_key)
) WITHOUT ROWID;
INSERT INTO "headrace_ordered_jobs" VALUES(1,'group:thread:a',0.0);
INSERT INTO "headrace_ordered_jobs" VALUES(2,'group:thread:a',1799402783.9501162);
CREATE TABLE "headrace_partitions" (
    id integer PRIMARY KEY,
    rank integer NOT NULL,
    virtual_time integer NOT NULL,
    min_job_id integer NOT NULL,
    wait_list text NOT NULL,
    runnable text NOT NULL,
    body text NOT NULL
);
INSERT INTO "headrace_partitions" VALUES(1380425121773900309,0,524288,1,'["default","group:thread:a","ordered","",{},[]]','job:speak','{"task":"speak","groups":["account:acme","thread:a"],"code":{"app":"project","declarations":["7a81ce20210a"]}}');
INSERT INTO "headrace_partitions" VALUES(5310481730729609250,0,0,9,'["default","group:tenant:paused","paused","",{},[]]','job:double','{"task":"double","groups":["tenant:paused"],"code":{"app":"project","declarations":["8768de1e1380"]}}');
INSERT INTO "headrace_partitions" VALUES(8242181097687323698,0,0,8,'["default","group:tenant:slow","full","jobs/0>0",{},[]]','job:double','{"task":"double","groups":["tenant:slow"],"code":{"app":"project","declarations":["8768de1e1380"]}}');
CREATE TABLE "headrace_payload_chunks" (
    id integer PRIMARY KEY,
    bodies text NOT NULL
);
INSERT INTO "headrace_payload_chunks" VALUES(14,'"poison"
"held"');
INSERT INTO "headrace_payload_chunks" VALUES(29,'"fresh"');
INSERT INTO "headrace_payload_chunks" VALUES(30,'"delayed"');
CREATE TABLE headrace_predecessors (
    key_name text, job_id integer,
    successor_id integer,  
    due_at double precision NOT NULL,  
    PRIMARY KEY (key_name, job_id)
) WITHOUT ROWID;
INSERT INTO "headrace_predecessors" VALUES('job	index	index',3,26,1799402796.036135);
CREATE TABLE headrace_publishers (
    job_id integer PRIMARY KEY, stream_id integer NOT NULL, progress text
);
INSERT INTO "headrace_publishers" VALUES(1,1,'{"done":1,"total":2}');
CREATE TABLE headrace_queue_samples (
    queue text, at integer,
    backlog integer NOT NULL, concurrency integer NOT NULL, errors integer NOT NULL,
    PRIMARY KEY (queue, at)
) WITHOUT ROWID;
INSERT INTO "headrace_queue_samples" VALUES('events',1799402780,1,2,1);
INSERT INTO "headrace_queue_samples" VALUES('events',1799402790,1,1,0);
CREATE TABLE headrace_queues (
    name text PRIMARY KEY,
    needs_maintenance smallint NOT NULL,
    body text NOT NULL
);
INSERT INTO "headrace_queues" VALUES('events',1,'{"counts":[0,0,1,0,1],"size":6,"floors":{"0":[1799402786475279,1400],"2":[1799402786481109,1400],"4":[1799402786507535,1400]},"age_floor":1799402786475279,"sent":2,"errors":1,"last_error":"ValueError: not yet","flow":{"entered":1.9991193088369668,"left":1.0,"weight":0.026420734890997277,"at":1799402786.5075355},"scale":{"ceiling":4,"changed_at":0.0,"cut_at":0.0,"needed_at":0.0,"good":0,"bad":0,"successes":0,"strikes":1.0,"answered":true,"outage":0,"suspect":[1400,1400]},"spec":"{\"lane\":{\"task\":\"consume\",\"queue\":\"events\",\"kind\":\"batch\"},\"cost\":{\"units\":1}}","running":{"16":2},"created_at":1799402786.481109,"modified_at":1799402786.481109,"sampled":[1799402790,1,1],"peak":1}');
CREATE TABLE headrace_ready (
    partition_id integer, id integer, size int NOT NULL, cost text NOT NULL, PRIMARY KEY (partition_id, id)
) WITHOUT ROWID;
INSERT INTO "headrace_ready" VALUES(1380425121773900309,2,30,'{"units":1,"cents":10}');
INSERT INTO "headrace_ready" VALUES(5310481730729609250,9,25,'{"units":1}');
INSERT INTO "headrace_ready" VALUES(6304808345014329102,27,7,'{"units":1}');
INSERT INTO "headrace_ready" VALUES(8242181097687323698,8,23,'{"units":1}');
CREATE TABLE "headrace_revoked_sessions" (id text PRIMARY KEY, expires_at double precision NOT NULL);
INSERT INTO "headrace_revoked_sessions" VALUES('signed-out',1799402856.0451376);
CREATE TABLE headrace_runs (
    id integer PRIMARY KEY, parent integer, workflow text NOT NULL, body text NOT NULL
);
INSERT INTO "headrace_runs" VALUES(11,NULL,'parent','{"id":11,"workflow":"parent","budgets":[10000,10000,16777216,10,1000],"spent":[3,2,8,{"units":3},1],"created_at":1799402786.4394872,"calls":3,"position":2,"seen":2,"open":1,"listens":{"3":"late"},"kept":1,"parked":{"task":"parent","kind":"run","code":{"app":"project","declarations":["15b08a377291"]}},"progress":[2,2]}');
INSERT INTO "headrace_runs" VALUES(13,NULL,'order','{"id":13,"workflow":"order","budgets":[10000,10000,16777216,null,1000],"spent":[0,0,25,{},0],"created_at":1799402786.46341,"standing":["pending",{"total":30},true,["pay"],[["ship",{}]],null,false,0],"calls":1,"seen":0,"epoch":1,"parked":{"task":"order","kind":"run","code":{"app":"project","declarations":["eee8554cc52a"]}}}');
INSERT INTO "headrace_runs" VALUES(17,11,'child','{"id":17,"workflow":"child","budgets":[10000,10000,16777216,10,1000],"spent":[2,0,12,{"units":1},0],"created_at":1799402786.514133,"parent":11,"calls":2,"position":1,"seen":1,"open":1,"listens":{"2":"more"},"parked":{"task":"child","kind":"run","code":{"app":"project","declarations":["fc3054ed231d"]}}}');
CREATE TABLE headrace_schedules (
    name text PRIMARY KEY,
    runnable text NOT NULL,
    timetable text NOT NULL,
    next_at double precision NOT NULL,
    last_id integer
) WITHOUT ROWID;
INSERT INTO "headrace_schedules" VALUES('933ffe5c9de55ec7f111d831 project','job:tick','every 2s',1799402798.0,25);
CREATE TABLE headrace_schema (version integer NOT NULL);
INSERT INTO "headrace_schema" VALUES(1);
INSERT INTO "headrace_schema" VALUES(2);
CREATE TABLE "headrace_seen_events" (
    run_id integer, event_id text, PRIMARY KEY (run_id, event_id)
) WITHOUT ROWID;
INSERT INTO "headrace_seen_events" VALUES(11,'once');
CREATE TABLE "headrace_send_log" (
    id integer PRIMARY KEY,
    due integer NOT NULL,
    messages integer NOT NULL,
    size integer NOT NULL,
    queue text NOT NULL
);
INSERT INTO "headrace_send_log" VALUES(2900,1799402796040849,1,7,'events');
INSERT INTO "headrace_send_log" VALUES(3000,1799402798043254,1,9,'events');
CREATE TABLE headrace_shared_values (
    run_id integer,
    content_key text,
    body text NOT NULL,
    first_call_number integer NOT NULL,
    PRIMARY KEY (run_id, content_key)
);
INSERT INTO "headrace_shared_values" VALUES(11,'6cf4b1a87264bc13d529564c0c90dfad','6add5043c512a963 eea58ca56bcdf048',0);
CREATE TABLE "headrace_signal_inbox" (
    id integer PRIMARY KEY,
    run_id integer NOT NULL,
    name text NOT NULL,
    body text NOT NULL,
    event_id text
, dispatch text NOT NULL DEFAULT '');
INSERT INTO "headrace_signal_inbox" VALUES(31,11,'lent','3',NULL,'');
CREATE TABLE headrace_signals (
    run_id integer, name text, id integer, body text NOT NULL, dispatch text NOT NULL DEFAULT '', PRIMARY KEY (run_id, name, id)
);
INSERT INTO "headrace_signals" VALUES(11,'early',12,'2','');
CREATE TABLE headrace_state (id integer PRIMARY KEY, body text NOT NULL, version integer NOT NULL DEFAULT 0);
INSERT INTO "headrace_state" VALUES(1,'{"rotation":["events","default"],"stopping":{"3":false},"catalogs":["f18195b2a65bd2b904b39d9e"],"cursors":{"jobs":[0,1799402784.3702767],"limits":["",1799402784.3702767],"usage":[1799402794.695562,1799402784.3702767]},"app_retentions":{"project":864000000.0},"quota_scopes":["group:account:*"],"backlog_scopes":["group:thread:*"],"has_ordered_groups":true,"predecessor_counts":{"index":1}}',8269081661363503527);
CREATE TABLE headrace_stream_chunks (
    stream_id integer, last_event_id integer, end_offset integer NOT NULL, body text NOT NULL,
    PRIMARY KEY (stream_id, last_event_id)
);
INSERT INTO "headrace_stream_chunks" VALUES(1,1,22,'[["data",1,1,"first"]]');
INSERT INTO "headrace_stream_chunks" VALUES(1,2,61,'[["progress",1,1,{"done":1,"total":2}]]');
INSERT INTO "headrace_stream_chunks" VALUES(1,3,81,'[["reset",1,1,null]]');
INSERT INTO "headrace_stream_chunks" VALUES(1,4,103,'[["data",1,1,"first"]]');
INSERT INTO "headrace_stream_chunks" VALUES(1,5,142,'[["progress",1,1,{"done":1,"total":2}]]');
CREATE TABLE headrace_streams (
    id integer PRIMARY KEY, last_event_id integer NOT NULL, byte_count integer NOT NULL
);
INSERT INTO "headrace_streams" VALUES(1,5,142);
CREATE TABLE headrace_supervisors (
    id text PRIMARY KEY,
    serial integer NOT NULL,
    manifest_digest text NOT NULL,
    metadata text NOT NULL,
    usage text NOT NULL,
    claims text NOT NULL
, permits text NOT NULL DEFAULT '{}');
INSERT INTO "headrace_supervisors" VALUES('f32056ecd9b63cad',23,'f18195b2a65bd2b904b39d9e','{"host":"host","pid":20961,"details":{"workers":[{"pid":20976,"state":"busy","jobs":4,"memory":46137344}],"min_workers":1,"max_workers":1,"reason":"its size is fixed","memory":{"source":"host","limit":25282600960,"used":1350565888,"reserved":1048576},"pool_memory":109051904},"reserved_bytes":{"260cbd37-f329-4bd7":1048576}}','[{"group:account:acme":{"jobs":1,"units":1,"cents":10},"group:thread:a":{"jobs":1,"units":1,"cents":10},"queue:default":{"jobs":3,"units":3,"cents":10},"group:tenant:slow":{"jobs":1,"units":1},"queue:events":{"jobs":1,"units":1}},{},{},{},null]','[[{"task":"speak","groups":["account:acme","thread:a"],"code":{"app":"project","declarations":["7a81ce20210a"]},"turn_keys":["group:thread:a"]},{"units":1,"cents":10},[1],1799402786.3351226,false,1799402786.3600457,{},[],false,{"1":{"cents":7}}],[{"task":"index","code":{"app":"project","declarations":["4f19450f931e"]}},{"units":1},[3],1799402786.3351226,false,null,{},[],false,{}],[{"task":"double","groups":["tenant:slow"],"code":{"app":"project","declarations":["8768de1e1380"]}},{"units":1},[7],1799402786.481109,false,1799402786.5241418,{},[],false,{}],[{"task":"consume","queue":"events","kind":"batch"},{"units":1},[16],1799402786.481109,false,null,{},[],false,{}]]','{}');
CREATE TABLE headrace_tags (
    run_id integer, name text, content text NOT NULL, PRIMARY KEY (run_id, name)
) WITHOUT ROWID;
INSERT INTO "headrace_tags" VALUES(11,'customer','acme');
CREATE TABLE "headrace_task_history" (
    runnable text PRIMARY KEY, changed_at double precision NOT NULL, body text NOT NULL
);
INSERT INTO "headrace_task_history" VALUES('job:tick',1799402794.5673008,'{"wall":[0.00007285999890882522,0.0001600400009920122,0.00011627000094449613,0.000098489999800222,0.0001263999984075781],"cpu":[0.00007709999999999987,0.00016603999999999924,0.00012401000000000079,0.00010481000000000379,0.0001518400000000003],"peaks":[486058,122317,175621,40796,11525],"whole":[486058,122317,175621,40796,11525],"at":1799402794.0076804}');
INSERT INTO "headrace_task_history" VALUES('job:double',1799402787.5483959,'{"wall":[0.00022646000070380978,0.0008045300000958377,0.00011208999967493583,0.00003330000072310213,0.00012387000060698483],"cpu":[0.00022911000000000003,0.0007725799999999999,0.00011686999999999982,0.00006438000000000017,0.000028379999999999725],"peaks":[0,0,0,0,0],"whole":[0,0,0,0,0],"at":1799402786.5437026}');
INSERT INTO "headrace_task_history" VALUES('batch:consume',1799402786.5422244,'{"wall":[0.0006881300014356384],"cpu":[0.0006889099999999996],"peaks":[191374],"whole":[191374],"at":1799402786.5073745}');
INSERT INTO "headrace_task_history" VALUES('run:parent',1799402787.5483959,'{"wall":[0.006483130000560777,0.0019062499995925464,0.00026588000037008896],"cpu":[0.00040311999999999987,0.00010573000000000006,0.00009237000000000047],"peaks":[231990,243589,216989],"whole":[231990,243589,216989],"at":1799402786.5600717}');
INSERT INTO "headrace_task_history" VALUES('run:order',1799402786.5422244,'{"wall":[0.0016456100001960294],"cpu":[0.0000977399999999998],"peaks":[231990],"whole":[231990],"at":1799402786.5107398}');
INSERT INTO "headrace_task_history" VALUES('run:child',1799402786.5422244,'{"wall":[0.0018219899993709987],"cpu":[0.00006407000000000027],"peaks":[83021],"whole":[83021],"at":1799402786.5273333}');
CREATE TABLE "headrace_unique_keys" (
    name text PRIMARY KEY, job_id integer NOT NULL, until double precision NOT NULL
) WITHOUT ROWID;
INSERT INTO "headrace_unique_keys" VALUES('job	double	kept',5,2663402786.3700485);
INSERT INTO "headrace_unique_keys" VALUES('job	index	index',26,0.0);
INSERT INTO "headrace_unique_keys" VALUES('run	order	order',13,0.0);
CREATE TABLE headrace_usage (
    span integer,
    kind text,
    at integer,
    queue text,
    name text,
    task text,
    meter text,
    invocations integer NOT NULL,
    failures integer NOT NULL,
    wall double precision NOT NULL,
    cpu double precision NOT NULL,
    wait double precision NOT NULL,
    amount double precision NOT NULL,
    estimated double precision NOT NULL,
    latest double precision NOT NULL,
    boundary integer NOT NULL,
    PRIMARY KEY (span, kind, at, queue, name, task, meter)
)  WITHOUT ROWID;
INSERT INTO "headrace_usage" VALUES(1,'group',1799402785,'default','account:acme','speak','cents',0,0,0.0,0.0,0.0,10.0,3.0,1799402785.5380266,0);
INSERT INTO "headrace_usage" VALUES(1,'group',1799402785,'default','account:acme','speak','units',1,0,0.0,0.0,0.0,1.0,1.0,1799402785.5380266,0);
INSERT INTO "headrace_usage" VALUES(1,'group',1799402785,'default','thread:a','speak','cents',0,0,0.0,0.0,0.0,10.0,3.0,1799402785.5380266,0);
INSERT INTO "headrace_usage" VALUES(1,'group',1799402785,'default','thread:a','speak','units',1,0,0.0,0.0,0.0,1.0,1.0,1799402785.5380266,0);
INSERT INTO "headrace_usage" VALUES(1,'group',1799402786,'default','tenant:acme','double','units',4,0,0.00049572000170883257,0.00043873999999999975,0.022239208221435547,4.0,4.0,1799402786.5481162,0);
INSERT INTO "headrace_usage" VALUES(1,'group',1799402786,'default','tenant:broken','double','units',1,1,0.00080453000009583775,0.00077257999999999993,0.0097932815551757813,1.0,1.0,1799402786.5481162,0);
INSERT INTO "headrace_usage" VALUES(1,'sample',1799402789,'default','double','double','',1,0,0.0,0.0,0.0,3.0,0.0,1799402789.6319258,0);
INSERT INTO "headrace_usage" VALUES(1,'sample',1799402789,'default','index','index','',1,0,0.0,0.0,0.0,1.0,0.0,1799402789.6319258,0);
INSERT INTO "headrace_usage" VALUES(1,'sample',1799402789,'default','speak','speak','',1,0,0.0,0.0,0.0,2.0,0.0,1799402789.6319258,0);
INSERT INTO "headrace_usage" VALUES(1,'sample',1799402794,'default','double','double','',1,0,0.0,0.0,0.0,3.0,0.0,1799402794.6955619,0);
INSERT INTO "headrace_usage" VALUES(1,'sample',1799402794,'default','index','index','',1,0,0.0,0.0,0.0,1.0,0.0,1799402794.6955619,0);
INSERT INTO "headrace_usage" VALUES(1,'sample',1799402794,'default','speak','speak','',1,0,0.0,0.0,0.0,2.0,0.0,1799402794.6955619,0);
INSERT INTO "headrace_usage" VALUES(1,'task',1799402785,'default','speak','speak','cents',0,0,0.0,0.0,0.0,10.0,3.0,1799402785.5380266,0);
INSERT INTO "headrace_usage" VALUES(1,'task',1799402785,'default','speak','speak','units',1,0,0.0,0.0,0.0,1.0,1.0,1799402785.5380266,0);
INSERT INTO "headrace_usage" VALUES(1,'task',1799402786,'default','double','double','units',5,1,0.0013002500018046703,0.0012113199999999997,0.032032489776611328,5.0,5.0,1799402786.5481162,0);
INSERT INTO "headrace_usage" VALUES(1,'task',1799402786,'default','tick','tick','units',1,0,7.2859998908825219e-05,7.7099999999999868e-05,0.34569334983825684,1.0,1.0,1799402786.5481162,0);
INSERT INTO "headrace_usage" VALUES(1,'task',1799402786,'events','consume','consume','units',1,1,0.00068813000143563841,0.00068890999999999961,0.021696567535400391,1.0,1.0,1799402786.5481162,0);
INSERT INTO "headrace_usage" VALUES(1,'task',1799402788,'default','tick','tick','units',1,0,0.00016004000099201221,0.00016603999999999924,0.012419700622558594,1.0,1.0,1799402788.0193224,0);
INSERT INTO "headrace_usage" VALUES(1,'task',1799402790,'default','tick','tick','units',1,0,0.00011627000094449613,0.00012401000000000079,0.0040040016174316406,1.0,1.0,1799402790.0087514,0);
INSERT INTO "headrace_usage" VALUES(1,'task',1799402792,'default','tick','tick','units',1,0,9.8489999800222e-05,0.00010481000000000379,0.0015609264373779297,1.0,1.0,1799402792.006768,0);
INSERT INTO "headrace_usage" VALUES(1,'task',1799402794,'default','tick','tick','units',1,0,0.0001263999984075781,0.00015184000000000031,0.0038981437683105469,1.0,1.0,1799402794.0078559,0);
CREATE TABLE headrace_usage_inbox (at double precision NOT NULL, body text NOT NULL);
INSERT INTO "headrace_usage_inbox" VALUES(1799402796.0075982,'[["default","tick",[],1,0,0.00011350000022503082,0.00012255999999999379,{"units":1},0.0018982887268066406,{"units":1},{},false]]');
CREATE TABLE "headrace_wait_lists" (
    list_key text PRIMARY KEY,
    queue text NOT NULL,
    name text NOT NULL,
    reason text NOT NULL,
    recheck_at double precision,
    base_times text NOT NULL
, tenant_offsets text NOT NULL DEFAULT '[]') WITHOUT ROWID;
INSERT INTO "headrace_wait_lists" VALUES('["default","group:tenant:paused","paused","",{},[]]','default','group:tenant:paused','paused',NULL,'{"0":0}','[]');
INSERT INTO "headrace_wait_lists" VALUES('["default","group:tenant:slow","full","jobs/0>0",{},[]]','default','group:tenant:slow','full',NULL,'{"0":0}','[]');
INSERT INTO "headrace_wait_lists" VALUES('["default","group:thread:a","ordered","",{},[]]','default','group:thread:a','ordered',NULL,'{"0":524288}','[]');
CREATE INDEX headrace_jobs_due ON headrace_jobs (due_at, id) WHERE due_at IS NOT NULL;
CREATE INDEX headrace_jobs_deadline ON headrace_jobs (deadline) WHERE deadline IS NOT NULL;
CREATE INDEX headrace_jobs_failed ON headrace_jobs (id) WHERE failed IS NOT NULL;
CREATE INDEX headrace_jobs_run ON headrace_jobs (run_id, id) WHERE run_id IS NOT NULL;
CREATE INDEX headrace_limits_configured ON headrace_limits (name) WHERE configured IS NOT NULL;
CREATE INDEX headrace_runs_workflow ON headrace_runs (workflow, id);
CREATE INDEX headrace_tags_content ON headrace_tags (name, content, run_id);
CREATE INDEX headrace_schedules_next ON headrace_schedules (next_at);
CREATE INDEX headrace_partitions_order ON headrace_partitions (wait_list, rank, virtual_time, id);
CREATE INDEX headrace_wait_lists_name ON headrace_wait_lists (name);
CREATE INDEX headrace_wait_lists_reason ON headrace_wait_lists (reason);
CREATE INDEX headrace_wait_lists_recheck ON headrace_wait_lists (recheck_at)
    WHERE recheck_at IS NOT NULL;
CREATE INDEX headrace_unique_keys_job ON headrace_unique_keys (job_id);
CREATE INDEX headrace_signal_inbox_run ON headrace_signal_inbox (run_id);
CREATE INDEX headrace_message_ranges_due ON headrace_message_ranges (queue, stage, due, id);
CREATE INDEX headrace_message_ranges_age ON headrace_message_ranges (queue, since)
    WHERE since IS NOT NULL;
CREATE INDEX headrace_message_ranges_holder ON headrace_message_ranges (holder)
    WHERE holder IS NOT NULL;
CREATE TRIGGER headrace_advance_id_counter AFTER DELETE ON headrace_jobs
WHEN old.id > (SELECT last FROM headrace_ids) BEGIN UPDATE headrace_ids SET last = old.id; END;
CREATE INDEX headrace_lost_attempts_by_age ON headrace_lost_attempts (reaped_at);
CREATE INDEX headrace_ordered_jobs_by_position
ON headrace_ordered_jobs (limit_key, joined_at, job_id);
CREATE INDEX headrace_predecessors_by_job ON headrace_predecessors (job_id);
CREATE INDEX headrace_predecessors_by_successor ON headrace_predecessors (successor_id);
CREATE INDEX headrace_usage_by_name ON headrace_usage (name, span, kind, at);
CREATE INDEX headrace_ready_sample ON headrace_ready (partition_id) WHERE ((id / 32 % 1000003) * 618036 % 1000003 * (id / 32 % 1000003) % 1000003 + id) % 32 = 0;
COMMIT;
