"""Adapts the process that runs jobs to its standard streams, and rejects what it cannot run in."""

import io
import os
import sys
from contextlib import suppress

from headrace.domain.errors import InvalidValue


def enable_line_buffering() -> None:
    """Write each line that a job prints at once, so that none is lost if the process is killed."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)


def discard_output_after_hangup() -> None:
    """Redirect stdout and stderr if they are a closed terminal, on which `print` would raise."""
    for fd in (1, 2):
        try:
            os.write(fd, b"")
        except OSError:
            with suppress(OSError), open(os.devnull, "wb") as null_device:
                os.dup2(null_device.fileno(), fd)


def reject_green_threads() -> None:
    """Raise if threads or subprocesses are monkey-patched. Leases and timeouts need real ones."""
    for library, module_name, function_name, patch_name in (
        ("gevent", "gevent.monkey", "is_module_patched", "threading"),
        ("gevent", "gevent.monkey", "is_module_patched", "subprocess"),
        ("eventlet", "eventlet.patcher", "is_monkey_patched", "thread"),
    ):
        if (module := sys.modules.get(module_name)) and getattr(module, function_name)(patch_name):
            raise InvalidValue(
                f"{library} has monkey-patched `{patch_name}`, but a worker needs the standard "
                f"one. Apply {library}'s patches in your web server's entry point, not in a module "
                "that tasks import. To run many jobs at once, use `async def` or --threads."
            )
