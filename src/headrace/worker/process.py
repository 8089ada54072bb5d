"""A worker process's entry point. `def` jobs run on the main thread, which signals interrupt."""

import asyncio
import gc
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import msgspec
import uvloop

from headrace import logs
from headrace.database.client import Client
from headrace.database.url import open_database
from headrace.tasks.registry import Registry
from headrace.tasks.submit import register_job_lister
from headrace.worker import shared_state
from headrace.worker.app_loader import load_app
from headrace.worker.cpu import MeteredThreadPool, SubprocessCpuMeter, create_metered_task
from headrace.worker.environment import enable_line_buffering
from headrace.worker.executor import Executor
from headrace.worker.hooks import run_start_hooks, run_stop_hooks
from headrace.worker.interrupts import (
    STOP_SIGNAL,
    handle_stop_signal,
    has_background_work,
    interrupt_sync_job,
)
from headrace.worker.protocol import (
    Command,
    FrameDecoder,
    LoadApp,
    StartupResult,
    WorkerMessage,
    encode_frame,
)


def read_commands(channel: socket.socket) -> Iterator[Command]:
    """Yield the supervisor's commands. If it disconnects, kill this process group."""
    decoder: FrameDecoder[Command] = FrameDecoder(msgspec.msgpack.Decoder(Command))
    with suppress(OSError):
        while data := channel.recv(1 << 18):
            yield from decoder.decode_messages(data)
    os.killpg(0, signal.SIGKILL)


def handle_commands(commands: Iterator[Command], executor: Executor) -> None:
    try:
        for command in commands:
            executor.handle_command(command)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def find_app_mismatch(registry: Registry, load: LoadApp) -> str | None:
    """Return an error if the app's runnables have changed since the supervisor imported it."""
    for key, is_async in load.is_async_by_key.items():
        if key not in registry.runnables or registry.runnables[key].is_async != is_async:
            name = key.partition(":")[2]
            return f'"{name}" has changed or gone since the supervisor started. Restart that too.'
    return None


def main() -> None:
    """The arguments are file descriptors: the socket, the shared state, and any liveness lock."""
    # A no-op handler instead of SIG_IGN, which a job's subprocesses would inherit.
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        previous = signal.signal(signal_number, lambda *_: None)
        # A forked child gets the previous handler back, so that `terminate()` can end it.
        os.register_at_fork(after_in_child=partial(signal.signal, signal_number, previous))
    enable_line_buffering()
    channel = socket.socket(fileno=int(sys.argv[1]))
    for fd in sys.argv[1:]:
        os.set_inheritable(int(fd), False)
    commands = read_commands(channel)
    load = next(commands)
    assert isinstance(load, LoadApp)
    flags = load.flags
    state = shared_state.map_state(flags, int(sys.argv[2]))

    def send_message(message: WorkerMessage) -> None:
        with suppress(OSError):
            channel.sendall(encode_frame(message))

    try:
        app = load_app(load.target)
    except BaseException:
        send_message(StartupResult(traceback.format_exc()))
        return
    if app.client.database.url != load.url:
        app.client = Client(open_database(load.url), app.client.auto_migrate)
    logs.configure_logging(flags.log_format)
    loop = uvloop.new_event_loop()
    loop.set_default_executor(MeteredThreadPool(max(32, flags.concurrency)))
    loop.set_task_factory(create_metered_task)  # type: ignore[arg-type]
    threading.Thread(target=run_loop, name="headrace-loop", args=[loop], daemon=True).start()
    if error := find_app_mismatch(app.registry, load) or run_start_hooks(app.registry, loop):
        send_message(StartupResult(error))
        return
    logs.configure_logging(flags.log_format)  # Again, to cover handlers that a start hook added.
    executor = Executor(app.registry, loop, flags, state, send_message, load.spend_log_directory)
    register_job_lister(executor.list_running_jobs)
    executor.interrupt_sync_job = interrupt_sync_job
    executor.has_background_work = has_background_work
    executor.collect_subprocess_cpu = SubprocessCpuMeter().collect_seconds
    if flags.threads == 1:
        executor.cpu_clock = time.process_time  # Includes threads that a job's libraries start.
    signal.signal(STOP_SIGNAL, handle_stop_signal)
    threading.Thread(
        target=handle_commands, name="headrace-commands", args=[commands, executor], daemon=True
    ).start()
    executor.start_extra_threads()
    gc.freeze()  # So that collections do not traverse the app's modules again and again.
    send_message(StartupResult(cpu_seconds=time.process_time()))
    executor.run_sync_jobs()
    run_stop_hooks(app.registry, loop)


def run_loop(loop: asyncio.AbstractEventLoop) -> None:
    asyncio.set_event_loop(loop)
    while True:
        # asyncio stops the loop if a task that a job has spawned raises one of these.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


if __name__ == "__main__":
    main()
