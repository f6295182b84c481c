import math

import pytest

from svmqp.utils import resources

VERSION_2 = {
    "job/memory.max": "1000",
    "job/memory.current": "700",
    "job/memory.stat": "anon 400\nfile 300\nactive_file 100\ninactive_file 150",
    "job/cpu.max": "150000 100000",
    "job/step/memory.max": "max",
    "job/step/memory.current": "200",
    "job/step/cpu.max": "max 100000",
}
VERSION_1 = {
    "memory/memory.limit_in_bytes": "9223372036854771712",
    "memory/job/memory.limit_in_bytes": "1000",
    "memory/job/memory.usage_in_bytes": "700",
    "memory/job/memory.stat": "inactive_file 1\ntotal_active_file 100\ntotal_inactive_file 150",
    "memory/job/step/memory.limit_in_bytes": "900",
    "memory/job/step/memory.usage_in_bytes": "200",
    "cpu/cpu.cfs_quota_us": "-1",
    "cpu/cpu.cfs_period_us": "100000",
    "cpu/job/cpu.cfs_quota_us": "150000",
    "cpu/job/cpu.cfs_period_us": "100000",
}
CONTAINER = {
    name.replace("job/", ""): text for name, text in VERSION_1.items() if "job/" in name and "step" not in name
}


@pytest.mark.parametrize(
    ("membership", "files", "memory", "cores"),
    [
        ("0::/job/step", VERSION_2, 550, 1.5),
        ("0::/", {"memory.max": "1000", "memory.current": "10", "cpu.max": "50000 100000"}, 990, 0.5),
        ("0::/another", VERSION_2, math.inf, math.inf),
        ("5:memory:/job/step\n3:cpu,cpuacct:/job/step\n2:cpuset:/a:b\n0::/", VERSION_1, 550, 1.5),
        ("5:memory:/docker/4f1\n3:cpu,cpuacct:/docker/4f1", CONTAINER, 550, 1.5),
    ],
    ids=["nested", "container", "unlimited", "version 1, nested", "version 1, container"],
)
def test_tightest_ancestor_cgroup_limit_applies(tmp_path, membership, files, memory, cores):
    files = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (resources.read_cgroup_free_bytes(tmp_path), resources.read_cgroup_cpu_quota(tmp_path)) == (memory, cores)


def test_no_cgroups_means_no_limit(tmp_path):
    assert resources.read_cgroup_free_bytes(tmp_path) == resources.read_cgroup_cpu_quota(tmp_path) == math.inf
