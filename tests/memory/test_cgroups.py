"""Container readings, from directories laid out as the kernel lays them out."""

import os

import pytest

from headrace.supervisor.cgroup import Cgroups
from headrace.supervisor.memory_readings import count_usable_cores, read_system_memory

MIB = 2**20
GIB = 2**30
NO_LIMIT_V1 = 9223372036854771712

V2 = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
UNIFIED = "31 24 0:27 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"


def format_v1_mount(controllers, subtree="/"):
    return f"40 30 0:35 {subtree} /sys/fs/cgroup/{controllers} rw - cgroup cgroup rw,{controllers}"


@pytest.fixture
def create_cgroups(tmp_path):
    def build_cgroups(membership, mounts, directories):
        files = {"proc/self/cgroup": membership, "proc/self/mountinfo": "\n".join(mounts)}
        for directory, contents in directories.items():
            files |= {f"sys/fs/cgroup/{directory}/{name}": text for name, text in contents.items()}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return Cgroups(tmp_path)

    return build_cgroups


def format_stat(**fields):
    return "\n".join(f"{key} {value}" for key, value in fields.items())


def build_v2_files(limit, used, high="max", **fields):
    return {
        "memory.max": limit,
        "memory.high": high,
        "memory.current": used,
        "memory.stat": format_stat(**fields),
    }


def build_v1_files(limit, used, **fields):
    totals = {key if "limit" in key else f"total_{key}": value for key, value in fields.items()}
    return {
        "memory.limit_in_bytes": limit,
        "memory.usage_in_bytes": used,
        "memory.stat": format_stat(**totals),
    }


@pytest.fixture(params=["v1", "v2"])
def create_container(request, create_cgroups):
    def build_cgroups(limit, used, **fields):
        if request.param == "v1":
            directories = {"memory": build_v1_files(limit, used, **fields)}
            return create_cgroups("4:memory:/", [format_v1_mount("memory")], directories)
        return create_cgroups("0::/", [V2], {".": build_v2_files(limit, used, **fields)})

    return build_cgroups


def get_tightest(cgroups):
    return min(cgroups.read_memory(), key=lambda reading: reading.free)


@pytest.mark.parametrize("limit", [GIB, 64 * GIB])
def test_inactive_file_cache_is_available(create_container, limit):
    cgroups = create_container(limit, limit * 95 // 100, inactive_file=limit * 90 // 100)
    assert get_tightest(cgroups).free > limit * 0.8


@pytest.mark.parametrize("limit", [GIB, 64 * GIB])
@pytest.mark.parametrize(("percent", "kind"), [(95, "anon"), (95, "shmem"), (100, "anon")])
def test_anonymous_memory_and_tmpfs_are_not_available(create_container, limit, percent, kind):
    used = limit * percent // 100
    cache = used if kind == "shmem" else 0  # the kernel lists tmpfs as "file" and "cache" too
    cgroups = create_container(
        limit, used, **{kind: used}, file=cache, cache=cache, inactive_file=0
    )
    assert get_tightest(cgroups).free < 0


def test_a_container_full_of_active_cache_does_not_block_jobs_indefinitely(create_container):
    assert get_tightest(create_container(GIB, GIB, active_file=900 * MIB)).free > 300 * MIB


def test_a_container_full_of_dentries_does_not_block_jobs_indefinitely(create_cgroups):
    cgroups = create_cgroups(
        "0::/", [V2], {".": build_v2_files(GIB, GIB, slab_reclaimable=900 * MIB)}
    )
    assert get_tightest(cgroups).used == GIB - 450 * MIB


@pytest.mark.parametrize(("covers", "limit"), [(1, GIB), (0, 2 * GIB)])
def test_a_v1_ancestor_counts_only_if_it_covers_its_children(create_cgroups, covers, limit):
    parent = build_v1_files(GIB, MIB) | {"memory.use_hierarchy": covers}
    directories = {"memory/a": parent, "memory/a/b": build_v1_files(2 * GIB, MIB)}
    assert (
        get_tightest(
            create_cgroups("4:memory:/a/b", [format_v1_mount("memory")], directories)
        ).limit
        == limit
    )


def test_another_mount_may_hold_a_line_break_that_the_kernel_does_not_escape(create_cgroups):
    other = "50 24 8:1 / /media/disk\r rw - vfat /dev/sdb1 rw"
    assert (
        get_tightest(create_cgroups("0::/", [other, V2], {".": build_v2_files(GIB, 0)})).limit
        == GIB
    )


def test_a_limit_resized_in_place_is_seen(create_container):
    cgroups = create_container(GIB, 0)
    create_container(2 * GIB, 0)
    assert get_tightest(cgroups).limit == 2 * GIB


def test_a_nested_group_is_read_rather_than_the_root(create_cgroups):
    directories = {
        ".": {},
        "pods": build_v2_files("max", 9 * GIB),
        "pods/a": build_v2_files(GIB, 100 * MIB),
    }
    (reading,) = create_cgroups("0::/pods/a", [V2], directories).read_memory()
    assert (reading.source, reading.limit, reading.used) == ("cgroup v2", GIB, 100 * MIB)


def test_an_ancestor_that_a_sibling_fills_is_the_tightest(create_cgroups):
    directories = {
        "pod": build_v2_files(4 * GIB, 3500 * MIB),
        "pod/a": build_v2_files(2 * GIB, 100 * MIB),
    }
    assert get_tightest(create_cgroups("0::/pod/a", [V2], directories)).limit == 4 * GIB


def test_an_ancestor_hidden_from_a_v1_container_still_counts(create_cgroups):
    directories = {"memory": build_v1_files(NO_LIMIT_V1, MIB, hierarchical_memory_limit=GIB)}
    cgroups = create_cgroups(
        "4:memory:/docker/abc", [format_v1_mount("memory", "/docker/abc")], directories
    )
    assert get_tightest(cgroups).limit == GIB


@pytest.mark.parametrize("limit", ["max", 2 * GIB])
def test_memory_high_is_a_limit(create_cgroups, limit):
    assert (
        get_tightest(create_cgroups("0::/", [V2], {".": build_v2_files(limit, 0, high=GIB)})).limit
        == GIB
    )


def test_a_hybrid_system_is_read_where_the_controller_is(create_cgroups):
    directories = {"memory/app": build_v1_files(GIB, MIB), "unified/app": {"cgroup.procs": 1}}
    cgroups = create_cgroups(
        "4:memory:/app\n0::/app", [UNIFIED, format_v1_mount("memory")], directories
    )
    assert [(r.source, r.limit) for r in cgroups.read_memory()] == [("cgroup v1", GIB)]


@pytest.mark.parametrize("path", ["/on/the/host", "/../../elsewhere"])
def test_a_path_from_outside_the_container_means_the_mounted_group(create_cgroups, path):
    assert (
        get_tightest(create_cgroups(f"0::{path}", [V2], {".": build_v2_files(GIB, 0)})).limit == GIB
    )


def test_a_mount_point_may_hold_a_space(create_cgroups):
    mount = V2.replace("/sys/fs/cgroup", r"/sys/fs/cgroup/a\040b")
    assert (
        get_tightest(create_cgroups("0::/", [mount], {"a b": build_v2_files(GIB, 0)})).limit == GIB
    )


@pytest.mark.parametrize(
    ("membership", "mounts", "directories"),
    [
        ("0::/", [V2], {".": build_v2_files("max", GIB)}),
        ("4:memory:/", [format_v1_mount("memory")], {"memory": build_v1_files(NO_LIMIT_V1, GIB)}),
        ("0::/", [V2], {".": {"memory.max": GIB}}),
        ("0::/", [V2], {".": build_v2_files("", "")}),
        ("0::/a", [V2], {}),
        ("0::/", [], {}),
        ("", [], {}),
    ],
)
def test_with_no_limit_or_missing_files_the_host_is_read(
    create_cgroups, membership, mounts, directories
):
    cgroups = create_cgroups(membership, mounts, directories)
    assert [reading.source for reading in read_system_memory(cgroups)] == ["host"]
    assert count_usable_cores(cgroups) == os.process_cpu_count()


def test_the_tightest_v2_cpu_quota_counts(create_cgroups):
    directories = {
        "a": {"cpu.max": "50000 100000"},
        "a/b": {"cpu.max": "max 100000"},
        "a/b/c": {"cpu.max": "300000 100000"},
    }
    cgroups = create_cgroups("0::/a/b/c", [V2], directories)
    assert (cgroups.read_cpu_quota(), count_usable_cores(cgroups)) == (0.5, 1)


@pytest.mark.parametrize(("quota", "cores"), [(250000, 2.5), (-1, None)])
def test_a_v1_cpu_quota_is_read(create_cgroups, quota, cores):
    directories = {"cpu,cpuacct": {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100000}}
    cgroups = create_cgroups(
        "3:cpuset:/\n2:cpu,cpuacct:/",
        [format_v1_mount("cpuset"), format_v1_mount("cpu,cpuacct")],
        directories,
    )
    assert cgroups.read_cpu_quota() == cores
