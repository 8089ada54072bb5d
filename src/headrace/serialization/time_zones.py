"""The time zone of a `datetime` or a `time`, of which ISO 8601 text keeps only the UTC offset."""

from datetime import datetime, time, timedelta, timezone, tzinfo

type Zone = str | tuple[float, str | None]  # An IANA key, or an offset in seconds and its name.

_OFFSET_PRECISION = timedelta(minutes=1)  # Of the offset in JSON.


def describe_zone(zone: tzinfo | None) -> Zone | None:
    """Return the stored form of a `ZoneInfo` or a `timezone`, or `None` for any other `zone`."""
    if zone is None:
        return None
    if isinstance(zone, timezone):
        offset, name = zone.utcoffset(None), zone.tzname(None)
        return offset.total_seconds(), None if name == timezone(offset).tzname(None) else name
    from zoneinfo import ZoneInfo

    return zone.key if isinstance(zone, ZoneInfo) else None


def is_same_time(original: datetime | time, decoded: datetime | time) -> bool:
    """Compare the local time, `fold` and zone. `==` compares only instants."""
    if original.fold != decoded.fold or original.isoformat() != decoded.isoformat():
        return False
    if original.tzinfo is decoded.tzinfo:
        return True
    if (zone := describe_zone(original.tzinfo)) is not None:
        return zone == describe_zone(decoded.tzinfo)
    # Another library's zone is equivalent to its offset only if that is constant.
    return original.tzinfo is not None and original.tzinfo.utcoffset(None) is not None


def restore_zone(value: datetime | time, zone: Zone | None, fold: int) -> datetime | time:
    """Return `value` in `zone`. A `datetime` keeps its instant if the zone's rules have changed."""
    restored = value.replace(fold=fold, tzinfo=value.tzinfo if zone is None else _load_zone(zone))
    before, after = value.utcoffset(), restored.utcoffset()
    if before is None or after is None or abs(after - before) < _OFFSET_PRECISION:
        return restored
    return value.astimezone(restored.tzinfo) if isinstance(value, datetime) else value


def _load_zone(zone: Zone) -> tzinfo:
    if isinstance(zone, str):
        from zoneinfo import ZoneInfo

        return ZoneInfo(zone)
    offset, name = timedelta(seconds=zone[0]), zone[1]
    return timezone(offset) if name is None else timezone(offset, name)
