import pytest

from offload import system
from offload.limits import host_limits

MB = 10**6


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "usable_cores", lambda: 16)

    def make(groups, files):
        for name, text in {
            "proc/self/cgroup": groups,
            **{f"sys/fs/cgroup/{k}": v for k, v in files.items()},
        }.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        limits = host_limits(tmp_path)
        return limits.total_nbytes, limits.free_nbytes, limits.num_cores

    return make


def test_v2_takes_a_parents_limit_and_counts_inactive_cache_as_free(machine):
    files = {
        "a b/job/memory.max": "max",
        "a b/job/cpu.max": "max 100000",
        "a b/memory.max": 200 * MB,
        "a b/memory.current": 150 * MB,
        "a b/memory.stat": f"anon 5\nactive_file {20 * MB}\ninactive_file {40 * MB}",
        "a b/cpu.max": "250000 100000",
    }
    assert machine("0::/a b/job", files) == (200 * MB, 90 * MB, 3)


def test_v1_in_a_container_whose_group_is_the_root_of_the_mount(machine):
    files = {
        "memory/memory.limit_in_bytes": 100 * MB,
        "memory/memory.usage_in_bytes": 90 * MB,
        "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {30 * MB}",
        "cpu,cpuacct/cpu.cfs_quota_us": 50000,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
    }
    assert machine("4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/", files) == (100 * MB, 40 * MB, 1)


def test_no_limit_leaves_the_machines(machine, tmp_path):
    files = {
        "memory/memory.limit_in_bytes": 2**63 - 4096,
        "cpu/cpu.cfs_quota_us": -1,
        "cpu/cpu.cfs_period_us": 100000,
    }
    total, _, cores = machine("4:memory:/\n1:cpu:/", files)
    assert (total, cores) == (host_limits(tmp_path / "no such system").total_nbytes, 16)
