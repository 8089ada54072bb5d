"""Reads the memory and CPU limits of this process's cgroups: v1, v2 or hybrid."""

import functools
import re
import socket
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from headrace.policy.resources.headroom import Headroom

# Version 1 spells "no limit" as a number just under 2**63.
_UNLIMITED = 2**62


@dataclass(frozen=True, slots=True)
class _Hierarchy:
    version: int
    directories: list[Path]  # this process's group, then each ancestor that is visible


class Cgroups:
    """Locates the groups once, but rereads their files, because a limit can change at run time."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._memory = _locate_hierarchy(root, "memory")
        self._cpu = _locate_hierarchy(root, "cpu")

    def read_memory(self) -> list[Headroom]:
        """Return a reading for each group, this one or an ancestor, that has a memory limit."""
        if self._memory is None:
            return []
        read, (group, *ancestors) = _read_memory_v2, self._memory.directories
        if self._memory.version == 1:
            # Before Linux 5.11 a group could leave its children out of its limit.
            read = _read_memory_v1
            ancestors = [
                parent
                for parent in ancestors
                if _read_integer(parent / "memory.use_hierarchy") != 0
            ]
        return [reading for directory in (group, *ancestors) if (reading := read(directory))]

    def read_cpu_quota(self) -> float | None:
        """Return the lowest CPU quota, in cores."""
        if self._cpu is None:
            return None
        read = _read_quota_v1 if self._cpu.version == 1 else _read_quota_v2
        return min(
            (cores for directory in self._cpu.directories if (cores := read(directory))),
            default=None,
        )


def _locate_hierarchy(root: Path, controller: str) -> _Hierarchy | None:
    paths = {}
    for line in _read_lines(root / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            paths[1] = PurePosixPath(path)
        elif not controllers:
            paths[2] = PurePosixPath(path)
    # On a hybrid system a controller lives in version 1 if it is listed there at all.
    for version, group in sorted(paths.items()):
        mounts = list(_find_mounts(root, version, controller))
        for subtree, mount_point in mounts:
            if group.is_relative_to(subtree) and ".." not in group.parts:
                relative = group.relative_to(subtree)
                return _Hierarchy(
                    version, [mount_point / part for part in (relative, *relative.parents)]
                )
        if mounts:
            # A container may be given its path on the host while only its group is mounted.
            return _Hierarchy(version, [mounts[0][1]])
    return None


def _find_mounts(root: Path, version: int, controller: str) -> Iterator[tuple[PurePosixPath, Path]]:
    """Yield the root within the hierarchy, and the mount point, of each of its mounts."""
    for line in _read_lines(root / "proc/self/mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        if (version, kind) == (2, "cgroup2") or (
            (version, kind) == (1, "cgroup") and controller in options.split(",")
        ):
            subtree, mount_point = (_unescape_path(field) for field in mount.split(" ")[3:5])
            yield PurePosixPath(subtree), root / mount_point.lstrip("/")


def _read_memory_v2(directory: Path) -> Headroom | None:
    # Past memory.high the kernel stalls the group, which for a job is as bad as a kill.
    limits = [n for name in ("memory.max", "memory.high") if (n := _read_integer(directory / name))]
    if not limits or (used := _read_integer(directory / "memory.current")) is None:
        return None
    stat = _read_memory_stat(directory)
    cache = _estimate_reclaimable_cache(
        *(stat.get(k, 0) for k in ("inactive_file", "active_file", "file_mapped"))
    )
    # File lookups fill a group with dentries and inodes, only some of which can be freed.
    cache += stat.get("slab_reclaimable", 0) // 2
    return Headroom.from_container(
        "cgroup v2", min(limits), max(0, used - cache), _get_scope(directory)
    )


def _read_memory_v1(directory: Path) -> Headroom | None:
    stat = _read_memory_stat(directory)
    # The hierarchical limit also covers ancestors that a container cannot see.
    limit = min(
        _read_integer(directory / "memory.limit_in_bytes") or _UNLIMITED,
        stat.get("hierarchical_memory_limit", _UNLIMITED),
    )
    if limit >= _UNLIMITED or (used := _read_integer(directory / "memory.usage_in_bytes")) is None:
        return None
    keys = ("total_inactive_file", "total_active_file", "total_mapped_file")
    cache = _estimate_reclaimable_cache(*(stat.get(key, 0) for key in keys))
    return Headroom.from_container("cgroup v1", limit, max(0, used - cache), _get_scope(directory))


@functools.cache
def read_host_id() -> str:
    """Return an id that all containers on this host share, although their host names differ."""
    return _read_text(Path("/proc/sys/kernel/random/boot_id"))[:18] or socket.gethostname()


def _get_scope(directory: Path) -> str:
    # The inode identifies a cgroup in every namespace. Its path does not.
    with suppress(OSError):
        return f"{read_host_id()}/{directory.stat().st_ino}"
    return ""


def _estimate_reclaimable_cache(inactive: int, active: int, mapped: int) -> int:
    """Return the page cache that the kernel would evict before an OOM kill. Excludes tmpfs.

    Active cache turns inactive only under pressure, so counting all of it as used would block
    jobs indefinitely in a container that once read a big file twice.
    """
    return inactive + max(0, active - mapped) // 2


def _read_quota_v2(directory: Path) -> float | None:
    quota, _, period = _read_text(directory / "cpu.max").partition(" ")
    return int(quota) / int(period) if quota.isdecimal() and period.isdecimal() else None


def _read_quota_v1(directory: Path) -> float | None:
    quota, period = (
        _read_integer(directory / "cpu.cfs_quota_us"),
        _read_integer(directory / "cpu.cfs_period_us"),
    )
    return quota / period if quota and period else None


def _read_memory_stat(directory: Path) -> dict[str, int]:
    pairs = (line.partition(" ") for line in _read_lines(directory / "memory.stat"))
    return {key: int(value) for key, _, value in pairs if value.isdecimal()}


def _read_integer(path: Path) -> int | None:
    """Return the file's integer, or None for "max", -1 or an unreadable file."""
    text = _read_text(path)
    return int(text) if text.isdecimal() else None


def _read_lines(path: Path) -> list[str]:
    # Not `splitlines`: the kernel escapes a newline in a name, but no other line break.
    return [line for line in _read_text(path).split("\n") if line]


def _read_text(path: Path) -> str:
    try:
        return path.read_bytes().decode(errors="surrogateescape").strip()
    except OSError:
        return ""


def _unescape_path(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
