"""An attempt's spend log: a local file of its charges and acknowledgements.

A worker appends to it before `charge` or `ack` returns, so the record survives the death of the
worker and of its supervisor. It is not synced to disk, so it does not survive the host's.
"""

import logging
import os
from contextlib import suppress
from functools import cache
from typing import Final

import msgspec

from headrace.domain.records import Spend, compute_max_meters

log = logging.getLogger("headrace")

_decode_spend: Final = msgspec.json.Decoder(Spend).decode


def build_file_name(job_id: int, claimed_at: float) -> str:
    return f"{job_id}-{claimed_at!r}"


def parse_job_id(file_name: str) -> int | None:
    prefix = file_name.partition("-")[0]
    return int(prefix) if prefix.isdecimal() else None


def append_spend(directory: str, spend: Spend) -> None:
    """Append `spend` to its attempt's log in `directory`. An I/O error is logged, not raised."""
    path = f"{directory}/{build_file_name(spend.job_id, spend.claimed_at)}"
    try:
        fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            # The newline is first, so that a record that a full disk cut short spoils no other.
            os.write(fd, b"\n" + msgspec.json.encode(spend))
        finally:
            os.close(fd)
    except OSError as error:
        warn_of_missing_logs(error.strerror)


def read_spend(path: str) -> Spend | None:
    """Merge the records of the log at `path`. Return `None` if it has none, or is unreadable."""
    total = None
    with suppress(OSError), open(path, "rb") as file:
        for line in file:
            with suppress(msgspec.DecodeError):
                spend = _decode_spend(line)
                total = total or Spend(spend.job_id, spend.claimed_at)
                total.charged = compute_max_meters(total.charged, spend.charged)
                total.acked_ids += spend.acked_ids
    return total


@cache
def warn_of_missing_logs(cause: str | None) -> None:
    """Log a warning once for each `cause`."""
    log.warning(
        "Cannot write a spend log (%s), so a crash can lose a job's last charges and "
        "acknowledgements. Free some disk space, or set TMPDIR to a writable directory.",
        cause,
        extra={"event": "spend_log.unwritable"},
    )
