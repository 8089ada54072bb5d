// `node worker.js install`, or `node worker.js work LOG`.
// Node cannot map the shared job log, and a write for each job would slow it down. So it keeps
// the job numbers in memory and writes them to LOG when it receives SIGTERM.
import { writeFileSync } from "node:fs";
import { Logger, run, runMigrations } from "graphile-worker";

const [command, logPath] = process.argv.slice(2);
const options = { connectionString: process.env.BENCH_URL, logger: new Logger(() => () => {}) };

if (command === "install") {
  await runMigrations(options);
} else {
  const log = { firstStart: null, numbers: [] };
  process.on("SIGTERM", () => {
    writeFileSync(logPath, JSON.stringify(log));
    process.exit(0);
  });
  await run({
    ...options,
    noHandleSignals: true,
    taskList: {
      noop(number) {
        log.firstStart ??= Number(process.hrtime.bigint()) / 1e9;
        log.numbers.push(number);
      },
    },
    preset: {
      worker: {
        concurrentJobs: 24,
        maxPoolSize: 24,
        localQueue: { size: 500 },
        completeJobBatchDelay: 0,
        failJobBatchDelay: 0,
      },
    },
  });
}
