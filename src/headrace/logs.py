"""Adds the current job to log records, and defines the two log formats of `headrace work`."""

import logging
from datetime import UTC, datetime
from typing import Final, Literal

import msgspec

from headrace.domain.validation import escape_unprintable
from headrace.tasks.current_job import job_context

type LogFormat = Literal["text", "json"]

JOB_FIELDS: Final = ("job_id", "task", "attempt", "run_id")
_STANDARD_ATTRIBUTES: Final = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def add_job(record: logging.LogRecord) -> bool:
    """A handler filter that sets `job_id`, `task`, `attempt` and `run_id` on `record`."""
    # Not a record factory: `logging` rejects an `extra=` whose key a factory has already set.
    job = job_context.get()
    values = (job.id, job.task, job.attempt, job.run_id) if job else (None,) * len(JOB_FIELDS)
    for name, value in zip(JOB_FIELDS, values, strict=True):
        vars(record).setdefault(name, value)
    return True


class TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        job_id, task = getattr(record, "job_id", None), getattr(record, "task", None)
        job = f"[{task} {job_id}] " if job_id else ""
        return f"{self.formatTime(record)} {record.levelname} {job}{record.message}"

    def format(self, record: logging.LogRecord) -> str:
        # Continuation lines are indented, so that a job's output cannot forge a record.
        return escape_unprintable(super().format(record), keep="\n\t").replace("\n", "\n  ")


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields: dict[str, object] = {
            "time": time.replace("+00:00", "Z"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
        }
        for name, value in vars(record).items():
            if name not in _STANDARD_ATTRIBUTES and (value is not None or name not in JOB_FIELDS):
                fields.setdefault(name, value)
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        if record.stack_info:
            fields["stack"] = record.stack_info
        return msgspec.json.encode(
            {name: _encode_field(value) for name, value in fields.items()}
        ).decode()


def _encode_field(value: object) -> msgspec.Raw:
    """Encode `value`, as escaped text if it has no JSON form, so that the record is not lost."""
    try:
        return msgspec.Raw(msgspec.json.encode(value, enc_hook=repr))
    except TypeError, ValueError, RecursionError:
        return _encode_field(
            escape_unprintable(value if isinstance(value, str) else repr(value), keep="\n\t")
        )


def enable_logger() -> None:
    """Undo `disable_existing_loggers`, the default of `dictConfig` and `fileConfig`.

    To silence Headrace, set its logger's level.
    """
    logging.getLogger("headrace").disabled = False


def configure_logging(log_format: LogFormat) -> None:
    """Configure every handler. Call it after importing the app, which may add handlers."""
    enable_logger()
    root = logging.getLogger()
    if not root.handlers:
        logging.basicConfig(level=logging.INFO)
        root.handlers[0].setFormatter(TextFormatter())
    for logger in [root, *root.manager.loggerDict.values()]:
        for handler in getattr(logger, "handlers", ()):
            handler.addFilter(add_job)
            if log_format == "json" and type(handler) is logging.StreamHandler:
                handler.setFormatter(JsonFormatter())
