"""`headrace work --reload`: restarts the supervisor when a Python file changes."""

import logging
import shlex
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Final

from headrace.domain.errors import HeadraceError, format_missing_extra

SHUTDOWN_MARGIN: Final = 5  # Seconds after the grace period, before the supervisor is killed.
MAX_GRACE: Final = 86_400  # Seconds. It stands for `--grace none`.


def run_with_reload(target: str, options: Mapping[str, Any], grace: float | None) -> None:
    """Run `headrace work` in a child process, until this one is interrupted.

    This process never imports the app, so it survives an edit that breaks the import.
    """
    try:
        import watchfiles
    except ModuleNotFoundError as error:
        raise HeadraceError(format_missing_extra("--reload", "reload", error)) from error

    command = [sys.executable, "-m", "headrace", "work", *_format_flags(options), "--", target]
    watchfiles.run_process(
        Path.cwd(),
        target=shlex.join(command),
        target_type="command",
        watch_filter=watchfiles.PythonFilter(),
        callback=lambda changes: _log_reload(path for _, path in changes),
        sigint_timeout=int(MAX_GRACE if grace is None else grace) + SHUTDOWN_MARGIN,
        ignore_permission_denied=True,
    )


def _format_flags(options: Mapping[str, Any]) -> list[str]:
    return [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={value}")
        for name, values in options.items()
        for value in (values if isinstance(values, tuple) else [values])
        if value is not None and value is not False
    ]


def _log_reload(paths: Iterable[str]) -> None:
    logging.getLogger("headrace").info(
        "Reloading once the running jobs have ended, because %s changed.",
        min(paths),
        extra={"event": "reload"},
    )
