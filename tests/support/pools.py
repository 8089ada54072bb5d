"""The pool status that a supervisor publishes, and a cgroup directory for it to read."""

from headrace.policy.resources.pool_status import PoolStatus

MIB = 2**20


def get_pool_status(app):
    """The status of the one supervisor's pool."""
    supervisors = app.overview().supervisors
    return PoolStatus.from_details(supervisors[0].details) if supervisors else PoolStatus()


def list_worker_states(app):
    return sorted(worker.state for worker in get_pool_status(app).workers)


def write_cgroup(directory, limit, used=0, cache=0):
    """Write a cgroup, and return the environment in which `USE_TEST_CGROUP` finds it."""
    group = directory / "root/sys/fs/cgroup"
    group.mkdir(parents=True, exist_ok=True)
    (directory / "root/proc/self").mkdir(parents=True, exist_ok=True)
    files = {
        directory / "root/proc/self/cgroup": "0::/",
        directory
        / "root/proc/self/mountinfo": "30 1 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw",
        group / "memory.max": limit * MIB,
        group / "memory.current": used * MIB,
        group / "memory.stat": f"inactive_file {cache * MIB}",
    }
    for path, content in files.items():
        path.with_suffix(".new").write_text(f"{content}\n")
        path.with_suffix(".new").replace(path)
    return {"TEST_CGROUP_ROOT": str(directory / "root")}


USE_TEST_CGROUP = """
        if root := os.environ.get("TEST_CGROUP_ROOT"):
            import pathlib
            from headrace.supervisor.cgroup import Cgroups
            Cgroups.__init__.__defaults__ = (pathlib.Path(root),)
"""
